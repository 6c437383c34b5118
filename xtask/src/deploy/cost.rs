//! What a stack costs in a month with its groups held at their minimum, and at their maximum.
//!
//! Prices are in US dollars for eu-west-1, from list prices of January 2027.

use anyhow::Result;

use super::config::{Parameters, number};

const HOURS: f64 = 730.0;
/// By family, for the `2xlarge` size on demand.
const INSTANCE_HOUR: [(&str, f64); 3] = [("c6i", 0.365), ("c7i", 0.383), ("m7i", 0.449)];
const SPOT_SHARE: f64 = 0.45;
const DISK_GB: f64 = 0.088;
const ADDRESS: f64 = 3.65;
/// Requests, Lambda time and table writes for one box's heartbeats.
const HEARTBEATS: f64 = 0.58;
/// Seven metrics, four alarms, the scaler's ticks and the logs.
const CONTROL_PLANE: f64 = 3.5;
/// The snapshots of the kept images, and the weekly build.
const IMAGES: f64 = 3.5;

/// Dollars at the minimum and at the maximum, unless we know no price.
type Range = Option<[f64; 2]>;

pub fn table(parameters: &Parameters) -> Result<String> {
    let mut parts = parts(parameters)?;
    let add =
        |sum: [f64; 2], (_, part): &(&str, Range)| part.map(|p| [sum[0] + p[0], sum[1] + p[1]]);
    parts.push(("total", parts.iter().try_fold([0.0; 2], add)));
    let mut table = format!("{:<24}{:>10}{:>10}\n", "dollars a month at the", "minimum", "maximum");
    for (name, range) in parts {
        let [min, max] = range.map_or(["?"; 2].map(String::from), |r| r.map(|d| format!("{d:.2}")));
        table += &format!("  {name:<22}{min:>10}{max:>10}\n");
    }
    Ok(table
        + "(eu-west-1 list prices, spot at 45% of them, boxes up all month, no data transfer)\n")
}

fn parts(parameters: &Parameters) -> Result<Vec<(&'static str, Range)>> {
    let get = |name: &str| number(parameters, name).map(f64::from);
    let heavy = [get("HeavyMin")?, get("HeavyMax")?];
    let light = [get("LightMin")?, get("LightMax")?];
    let boxes = [heavy[0] + light[0], heavy[1] + light[1]];
    let times = |counts: [f64; 2], each: f64| counts.map(|count| count * each);

    let on_demand = hourly(&parameters["HeavyType"]);
    let spot: Option<Vec<f64>> = parameters["LightTypes"].split(',').map(hourly).collect();
    let spot = spot.map(|prices| SPOT_SHARE * prices.iter().sum::<f64>() / prices.len() as f64);
    let disks = (get("RootDiskGB")? + get("DataDiskGB")?) * DISK_GB;
    Ok(vec![
        ("heavy boxes", on_demand.map(|price| times(heavy, price * HOURS))),
        ("light boxes", spot.map(|price| times(light, price * HOURS))),
        ("disks and addresses", Some(times(boxes, disks + ADDRESS))),
        ("control plane", Some(times(boxes, HEARTBEATS).map(|beats| beats + CONTROL_PLANE))),
        ("images", Some([IMAGES; 2])),
    ])
}

/// Within a family, the price follows the size.
fn hourly(instance_type: &str) -> Option<f64> {
    let (family, size) = instance_type.split_once('.')?;
    let (_, price) = INSTANCE_HOUR.iter().find(|(name, _)| *name == family)?;
    let xlarges = match size {
        "large" => 0.5,
        "xlarge" => 1.0,
        _ => size.strip_suffix("xlarge")?.parse().ok()?,
    };
    Some(price * xlarges / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::deploy::config::tests::example;

    #[test]
    fn the_manual_shows_the_table_of_the_defaults() {
        let table = table(&example("HeavyMax", "8")).unwrap();
        assert!(include_str!("../../../docs/deploying.md").contains(&table), "{table}");
    }

    #[test]
    fn the_control_plane_of_eight_boxes_costs_under_ten_dollars() {
        let parts = parts(&example("LightMax", "0")).unwrap();
        let (_, range) = parts.iter().find(|(name, _)| *name == "control plane").unwrap();
        assert!(range.unwrap()[1] < 10.0);
    }

    #[test]
    fn an_unknown_type_has_no_price_and_gives_no_total() {
        assert_eq!(hourly("c7i.4xlarge"), Some(0.766));
        let table = table(&example("HeavyType", "z9.2xlarge")).unwrap();
        assert_eq!(table.lines().filter(|line| line.ends_with('?')).count(), 2);
    }
}
