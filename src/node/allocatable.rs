//! How much of the node's capacity pods may request. No I/O.

use std::collections::BTreeMap;

use anyhow::ensure;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use outrigger_contract::{Resources, quantity};

use super::BackendHealth;

/// What is set aside, by resource name.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Reservation(BTreeMap<String, Share>);

/// The sum of an amount, in thousandths, and a fraction of the capacity.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Share {
    millis: u128,
    fraction: f32,
}

impl Reservation {
    pub(crate) fn add(&mut self, resource: &str, millis: u128) {
        let share = self.0.entry(resource.to_owned()).or_default();
        share.millis = share.millis.saturating_add(millis);
    }

    pub(crate) fn set_fraction(&mut self, resource: &str, fraction: f32) {
        self.0.entry(resource.to_owned()).or_default().fraction = fraction;
    }

    /// The capacity and what is set aside of it, in thousandths. `None` if nothing is.
    fn split(&self, resource: &str, capacity: &Quantity) -> Option<(u128, u128)> {
        let (share, capacity) = (self.0.get(resource)?, quantity::millis(&capacity.0).ok()?);
        let units = ((capacity / 1000) as f64 * f64::from(share.fraction)) as u128;
        Some((capacity, share.millis.saturating_add(units * 1000)))
    }

    pub(crate) fn allocatable(&self, capacity: &Resources) -> Resources {
        let left = |(resource, amount): (&String, &Quantity)| {
            let left =
                self.split(resource, amount).map(|(all, reserved)| to_quantity(resource, all.saturating_sub(reserved)));
            (resource.clone(), left.unwrap_or_else(|| amount.clone()))
        };
        capacity.iter().map(left).collect()
    }

    /// A kubelet does not start with more set aside than there is.
    pub(crate) fn check(&self, health: &BackendHealth) -> anyhow::Result<()> {
        health.profile.as_ref().map_or(Ok(()), |_| self.check_capacity(&health.capacity()))
    }

    fn check_capacity(&self, capacity: &Resources) -> anyhow::Result<()> {
        for (resource, amount) in capacity {
            let Some((all, reserved)) = self.split(resource, amount) else { continue };
            ensure!(
                reserved <= all,
                "--system-reserved, --kube-reserved and --eviction-hard set aside {} of {resource}, and the node has \
                 only {}: lower them",
                to_quantity(resource, reserved).0,
                amount.0,
            );
        }
        Ok(())
    }
}

fn to_quantity(resource: &str, millis: u128) -> Quantity {
    Quantity(match millis / 1000 {
        _ if resource == "cpu" => format!("{millis}m"),
        bytes if bytes.is_multiple_of(1024) => format!("{}Ki", bytes / 1024),
        bytes => bytes.to_string(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_than_the_capacity_is_refused_at_start_and_leaves_nothing_later() {
        let mut reservation = Reservation::default();
        reservation.add("cpu", 2000);
        let cpus = |count: &str| Resources::from([("cpu".into(), Quantity(count.into()))]);
        reservation.check_capacity(&cpus("2")).unwrap();
        let error = reservation.check_capacity(&cpus("1")).unwrap_err().to_string();
        assert!(error.contains("set aside 2000m of cpu, and the node has only 1"), "{error}");
        assert_eq!(reservation.allocatable(&cpus("1")), cpus("0m"));
    }
}
