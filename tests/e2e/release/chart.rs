//! Every released chart value is still taken, has its default, and has an effect.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::for_each_release;
use crate::harness::*;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/outrigger");

pub(super) fn tests() -> Vec<Test> {
    vec![test!(every_value_keeps_its_default), test!(every_value_has_an_effect)]
}

/// The values `set` make the text `shows` appear in the chart that is rendered `with` some others.
#[derive(Deserialize)]
struct Effect {
    set: Value,
    shows: String,
    #[serde(default)]
    with: Map<String, Value>,
}

fn read_values(path: &Path) -> Result<Value> {
    Ok(serde_saphyr::from_str(&fs::read_to_string(path)?)?)
}

/// Each value that is no map of further values, by its JSON pointer.
fn leaves<'a>(values: &'a Value, pointer: &str) -> Vec<(String, &'a Value)> {
    let Some(map) = values.as_object().filter(|map| !map.is_empty()) else { return vec![(pointer.into(), values)] };
    map.iter().flat_map(|(key, value)| leaves(value, &format!("{pointer}/{}", key.replace('/', "~1")))).collect()
}

async fn render(values: &Value) -> Result<String> {
    let file = scratch("values").join("values.json");
    fs::write(&file, values.to_string())?;
    let rendered = output("helm", &["template", "a", CHART, &format!("--values={}", file.display())]).await;
    rendered.with_context(|| format!("with the values {values}"))
}

async fn every_value_keeps_its_default() -> Result<()> {
    let defaults = read_values(&Path::new(CHART).join("values.yaml"))?;
    for_each_release("chart-values.yaml", async |file| {
        let released = read_values(file)?;
        for (pointer, was) in leaves(&released, "") {
            let now = defaults.pointer(&pointer).with_context(|| format!("values.yaml has lost {pointer}"))?;
            ensure!(now == was, "the default of {pointer} was {was}, and is {now}");
        }
        render(&released).await.map(drop)
    })
    .await
}

async fn every_value_has_an_effect() -> Result<()> {
    let plain = render(&Map::new().into()).await?;
    for_each_release("chart-effects.json", async |file| {
        let effects: Vec<Effect> = serde_json::from_slice(&fs::read(file)?)?;
        for Effect { set, shows, with } in effects {
            let before = if with.is_empty() { plain.clone() } else { render(&with.clone().into()).await? };
            let after = render(&Value::from(with).with(set.clone())).await?;
            ensure!(after.contains(&shows) && !before.contains(&shows), "{set} no longer adds {shows:?} to the chart");
        }
        Ok(())
    })
    .await
}
