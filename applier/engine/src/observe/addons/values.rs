//! What a site gives an add-on: the cluster's facts, its own values, and secrets.

use anyhow::{Context, Result};
use kbundle_addons::ClusterFacts;
use kbundle_bundles::Addon;
use kbundle_manifests::{
    Check, Source,
    inventory::{Password, SiteAddon},
};
use kbundle_planner::{
    Problem,
    model::{DesiredState, SiteValues},
};
use serde_json::{Value, json};

use crate::fleet::Fleet;

pub fn facts(desired: &DesiredState) -> ClusterFacts {
    let settings = &desired.settings;
    let texts = |ranges: &[ipnet::IpNet]| ranges.iter().map(ToString::to_string).collect();
    ClusterFacts {
        cluster_name: settings.name.clone(),
        pod_cidrs: texts(&settings.pod_cidrs),
        service_cidrs: texts(&settings.service_cidrs),
        dns_domain: settings.dns_domain.clone(),
        api_host: settings.endpoint.host.clone(),
        api_port: settings.endpoint.port,
    }
}

/// One of the bundle's files of values or manifests, as this cluster gets it.
pub fn filled(desired: &DesiredState, source: &str, bytes: &[u8]) -> Result<String> {
    facts(desired)
        .fill(Source::from_bytes(source.as_ref(), bytes)?.text())
        .with_context(|| source.to_owned())
}

pub async fn gather(
    addon: &Addon,
    wanted: &SiteAddon,
    desired: &DesiredState<'_>,
    fleet: &Fleet<'_>,
) -> Result<SiteValues, Problem> {
    let remedy = format!("correct [addon.{}] in the inventory", addon.name);
    let problem = |cause: String| {
        Problem::new(
            Check::Addon,
            format!("add-on {}: {cause}", addon.name),
            &remedy,
        )
    };
    if !wanted.has_values() {
        return Ok(SiteValues::default());
    } else if addon.chart.is_none() {
        return Err(problem("it is no chart, so it takes no values".to_owned()));
    }
    let (mut values, mut tree) = (SiteValues::default(), json!({}));
    for text in wanted
        .values_file
        .iter()
        .cloned()
        .chain([plain(&wanted.values.clone().into()).to_string()])
    {
        values.texts.push(
            facts(desired)
                .fill(&text)
                .map_err(|error| problem(error.to_string()))?
                .into(),
        );
    }
    for (keys, source) in &wanted.secrets {
        let what = format!("value {} of add-on {}", keys.join("."), addon.name);
        let secret = match source {
            // Unlike a password, a key or a certificate has many lines.
            Password::File(path) => {
                let file = Source::read(path).map_err(|error| problem(error.to_string()))?;
                let line = file
                    .text()
                    .strip_suffix('\n')
                    .filter(|it| !it.contains('\n'));
                line.unwrap_or(file.text()).to_owned().into()
            }
            Password::Env(name) => std::env::var(name)
                .map_err(|_| {
                    problem(format!(
                        "{} should be in ${name}, which is not set",
                        keys.join(".")
                    ))
                })?
                .into(),
            Password::Prompt => fleet.typed_secret(&what, &remedy).await?,
        };
        let place = keys.iter().try_fold(&mut tree, |place, key| {
            place
                .as_object_mut()
                .map(|it| it.entry(key).or_insert(json!({})))
        });
        *place
            .ok_or_else(|| problem(format!("{} lies inside another secret", keys.join("."))))? =
            json!(secret);
        values.secrets.push(secret);
    }
    values.texts.push(tree.to_string().into());
    Ok(values)
}

/// TOML's dates have no counterpart, and become text.
fn plain(value: &toml::Value) -> Value {
    match value {
        toml::Value::Table(table) => Value::Object(
            table
                .iter()
                .map(|(key, inner)| (key.clone(), plain(inner)))
                .collect(),
        ),
        toml::Value::Array(items) => items.iter().map(plain).collect(),
        toml::Value::Datetime(time) => time.to_string().into(),
        other => json!(other),
    }
}
