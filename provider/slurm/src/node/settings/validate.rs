//! Checks the settings, and picks out those that jobs need.

use outrigger_contract::{Error, Result, quantity};
use outrigger_local::Network;

use super::{Settings, Ssh};
use crate::node::site_options;
use crate::protocol::job_settings::{ContainerRuntime, JobSettings, SiteFolder, is_plain};
use crate::protocol::requests::MAX_PODS;

impl Settings {
    /// The error names the first setting that is wrong.
    pub(crate) fn for_jobs(&self) -> Result<JobSettings> {
        let require = |holds: bool, rule: &str| if holds { Ok(()) } else { Err(Error::rejected(rule)) };
        require(
            is_plain(&self.work_dir),
            "workDir must be the absolute path of a folder that all compute nodes share",
        )?;
        // sbatch reads the first two as patterns in the path of the job's output.
        let special = |c: char| matches!(c, '%' | '\\') || c.is_control();
        require(!self.work_dir.to_string_lossy().contains(special), "workDir must hold no %, \\ or control character")?;
        require(self.scratch_dir.as_deref().is_none_or(is_plain), "scratchDir must be an absolute path")?;
        let named = |ssh: &Ssh| !ssh.destination.is_empty() && !ssh.destination.starts_with('-');
        require(self.ssh.as_ref().is_none_or(named), "ssh.destination must be a host or user@host")?;
        for SiteFolder { path, read_only } in &self.site_folders {
            let exposed =
                *read_only && self.site_folders.iter().any(|outer| !outer.read_only && path.starts_with(&outer.path));
            require(!exposed, &format!("siteFolders: {} cannot be read-only within a writable one", path.display()))?;
            let apart = is_plain(path) && !path.starts_with(&self.work_dir) && !self.work_dir.starts_with(path);
            let rule = "must be absolute and apart from workDir, which holds the secrets of all pods";
            require(apart, &format!("siteFolders: {} {rule}", path.display()))?;
        }
        self.check_site_options()?;
        for (resource, gres) in &self.gres {
            site_options::check_value(&format!("gres[{resource}].name"), &gres.name)?;
            require(
                resource.contains('/'),
                &format!("gres: {resource:?} needs a domain, as in example.com/{resource}"),
            )?;
        }
        let network = self.network.unwrap_or_default();
        let mut runtimes = self.runtime_handlers.values().chain([&self.runtime]);
        let is_isolated = network == Network::None && runtimes.all(|runtime| *runtime == ContainerRuntime::Local);
        let is_known = is_isolated || matches!(network, Network::Host | Network::Cluster);
        require(is_known, "network must be host or cluster, or none with runtime: local")?;
        require((0.001..=1000.0).contains(&self.queue_factor), "queueFactor must be from 0.001 to 1000")?;
        require((0.1..=120.0).contains(&self.poll_seconds), "pollSeconds must be from 0.1 to 120")?;
        require(
            (0.01..=1000.0).contains(&self.submissions_per_second),
            "submissionsPerSecond must be from 0.01 to 1000",
        )?;
        require((1..=MAX_PODS).contains(&self.max_pods), &format!("maxPods must be from 1 to {MAX_PODS}"))?;
        let bytes = |name: &str, text: &str| {
            quantity::units(text).map_err(|error| Error::rejected(format!("{name}: {error}")).with_source(error))
        };
        let log_file_bytes = bytes("containerLogMaxSize", &self.container_log_max_size)?;
        let keeps_logs = log_file_bytes > 0 && self.container_log_max_files >= 2;
        require(keeps_logs, "containerLogMaxSize must be above 0, and containerLogMaxFiles at least 2")?;
        Ok(JobSettings {
            runtime: self.runtime,
            runtime_handlers: self.runtime_handlers.clone(),
            seccomp_profile_dir: self.seccomp_profile_dir.clone(),
            scratch_dir: self.scratch_dir.clone(),
            image_dir: self.work_dir.join("images"),
            images: self.images.clone(),
            downloader: self.pull_images_on,
            image_store_bytes: bytes("imageStoreSize", &self.image_store_size)?,
            image_cache_bytes: bytes("imageCacheSize", &self.image_cache_size)?,
            gres: self.gres.clone(),
            site_folders: self.site_folders.clone(),
            allow_host_path: self.allow_host_path,
            allow_host_network: self.allow_host_network,
            allow_host_image: self.allow_host_image,
            network,
            log_file_bytes,
            log_files: self.container_log_max_files,
            node_is_remote: self.ssh.is_some(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::json;

    use super::*;

    #[test]
    fn a_bad_setting_is_named() {
        assert!(Settings::for_test(json!({})).for_jobs().is_ok());
        let cases = [
            (json!({"workDir": "work"}), "workDir"),
            (json!({"workDir": "/a/%j"}), "workDir"),
            (json!({"ssh": {"destination": "-oX=y"}}), "ssh.destination"),
            (json!({"siteFolders": [{"path": "/shared"}]}), "siteFolders"),
            (json!({"siteFolders": [{"path": "/a"}, {"path": "/a/b", "readOnly": true}]}), "read-only"),
            (json!({"sbatch": {"wrap": "id"}}), "wrap"),
            (json!({"sbatch": {"qos": "a\nb"}}), "sbatch.qos"),
            (json!({"allowedAnnotations": ["uid"]}), "uid"),
            (json!({"gres": {"widget": {"name": "widget"}}}), "domain"),
            (json!({"network": "none", "runtime": "apptainer"}), "network"),
            (json!({"imageStoreSize": "much"}), "imageStoreSize"),
            (json!({"pollSeconds": 0}), "pollSeconds"),
            (json!({"submissionsPerSecond": -1}), "submissionsPerSecond"),
        ];
        for (given, named) in cases {
            assert!(Settings::for_test(given).for_jobs().unwrap_err().to_string().contains(named), "{named}");
        }
    }

    #[test]
    fn a_host_path_follows_the_innermost_site_folder() {
        let folders = json!({"siteFolders": [{"path": "/data/out"}, {"path": "/data", "readOnly": true}]});
        let settings = Settings::for_test(folders).for_jobs().unwrap();
        let admit = |path: &str| settings.admit_path(Path::new(path), Path::to_owned).ok();
        let paths = ["/data/set", "/data/out/1", "/database", "/data/../etc"];
        assert_eq!(paths.map(admit), [Some(true), Some(false), None, None]);
    }
}
