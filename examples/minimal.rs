//! A node whose containers print their command line on the node's output, and succeed.

use std::{process::ExitCode, sync::Arc};

use outrigger::contract::*;

pub(crate) fn main() -> ExitCode {
    outrigger::main_with(|_setup| Ok(outrigger::Engine::new(Echo)))
}

struct Echo;

impl Access for Echo {}

#[async_trait]
impl Backend for Echo {
    fn name(&self) -> &str {
        "echo"
    }
    async fn remove(&self, _: &PodUid) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Runtime for Echo {
    async fn sandbox(&self, _: &SandboxSpec) -> Result<Arc<dyn Sandbox>> {
        Ok(Arc::new(Echo))
    }
}

#[async_trait]
impl Sandbox for Echo {
    async fn start(&self, container: &ContainerSpec) -> Result<Started> {
        println!("{}", container.argv.join(" "));
        Ok(Started::at(Timestamp::now()))
    }
    async fn wait(&self, _: &AttemptId) -> Result<Exit> {
        Ok(Exit::new(0, Timestamp::now(), Timestamp::now()))
    }
    async fn signal(&self, _: &AttemptId, _: Signal) -> Result<()> {
        Ok(())
    }
}
