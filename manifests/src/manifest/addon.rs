//! `[[addon]]`: manifests and charts to install.

use kbundle_bundles::{Audience, names};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::{
    ImageName,
    fields::{TextOr, audience, check},
    location::url_or_file,
};
use crate::{Error, Source, schema::shapes};

#[derive(Debug, Clone)]
pub struct AddonRequest {
    pub name: String,
    pub namespace: Option<String>,
    pub pod_network: bool,
    pub network_policy: bool,
    pub allow_pulls: bool,
    /// The hosts that get its images.
    pub only: Audience,
    pub excluded: Vec<String>,
    pub chart: Option<ChartRequest>,
    /// Each a URL or `file:PATH`, as are the manifests, where a path may be a directory's.
    pub values: Vec<String>,
    pub manifests: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ChartRequest {
    /// A directory or an archive: `file:PATH`, or a URL.
    At(String),
    /// In a repository, or with `oci://` in a registry. Without a version, the newest when the lock is made.
    Named {
        repository: String,
        name: String,
        version: Option<String>,
    },
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(super) struct Table {
    #[schemars(with = "String")]
    name: Spanned<String>,
    #[schemars(with = "Option<String>")]
    namespace: Option<Spanned<String>>,
    /// It replaces the default pod network.
    #[serde(default)]
    pod_network: bool,
    /// It enforces NetworkPolicy.
    #[serde(default)]
    network_policy: bool,
    /// Accept `imagePullPolicy: Always` and `:latest`.
    #[serde(default)]
    allow_pulls: bool,
    #[schemars(with = "Option<shapes::Only>")]
    only: Option<Vec<String>>,
    /// Names that are found but not needed.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    exclude_images: Vec<Spanned<String>>,
    /// A path, a URL, or a chart in a repository.
    #[schemars(with = "Option<shapes::TextOr<ChartTable>>")]
    chart: Option<Spanned<TextOr<ChartTable>>>,
    #[schemars(with = "Option<shapes::OneOrMore>")]
    values: Option<Spanned<toml::Value>>,
    #[schemars(with = "Option<shapes::OneOrMore>")]
    manifests: Option<Spanned<toml::Value>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ChartTable {
    /// `https://` or `oci://`.
    repository: String,
    name: String,
    version: Option<String>,
}

pub(super) fn resolve(
    tables: Vec<Spanned<Table>>,
    source: &Source,
) -> Result<Vec<AddonRequest>, Error> {
    let mut addons: Vec<AddonRequest> = Vec::new();
    for table in tables {
        let (span, table) = (table.get_ref().name.span(), table.into_inner());
        let label = |text| {
            check(source, text, |text: String| {
                names::LABEL.check(&text).map(|()| text)
            })
        };
        let files =
            |value: Option<_>| value.map_or(Ok(Vec::new()), |value| check(source, value, sources));
        let excluded = table
            .exclude_images
            .into_iter()
            .map(|text| check(source, text, |text| text.parse::<ImageName>().map(|_| text)));
        let addon = AddonRequest {
            name: label(table.name)?,
            namespace: table.namespace.map(label).transpose()?,
            pod_network: table.pod_network,
            network_policy: table.network_policy,
            allow_pulls: table.allow_pulls,
            only: audience(table.only).map_err(|problem| source.error(span.clone(), problem))?,
            excluded: excluded.collect::<Result<_, _>>()?,
            chart: table.chart.map(|it| check(source, it, chart)).transpose()?,
            values: files(table.values)?,
            manifests: files(table.manifests)?,
        };
        let problem = if addon.chart.is_some() != addon.manifests.is_empty() {
            "an add-on has either `manifests` or a `chart`"
        } else if addon.chart.is_none() && !addon.values.is_empty() {
            "only a chart takes `values`"
        } else if addons.iter().any(|other| other.name == addon.name) {
            "another add-on has this name"
        } else if addon.pod_network && addons.iter().any(|other| other.pod_network) {
            "another add-on is the pod network; mark only one"
        } else {
            addons.push(addon);
            continue;
        };
        return Err(source.error(span, problem));
    }
    Ok(addons)
}

fn sources(value: toml::Value) -> Result<Vec<String>, String> {
    let one = |value: &toml::Value| {
        url_or_file(
            value
                .as_str()
                .ok_or("expected a path or a URL in quotes, or a list of them")?,
        )
    };
    match &value {
        toml::Value::Array(values) => values.iter().map(one).collect(),
        value => Ok(vec![one(value)?]),
    }
}

fn chart(chart: TextOr<ChartTable>) -> Result<ChartRequest, String> {
    let ChartTable {
        repository,
        name,
        version,
    } = match chart {
        TextOr::Text(text) if text.starts_with("oci://") => {
            return Err(r#"write { repository = "oci://REGISTRY/PATH", name = "CHART", version = "1.2.3" }"#.to_owned());
        }
        TextOr::Text(text) => return url_or_file(&text).map(ChartRequest::At),
        TextOr::Table(table) => table,
    };
    let repository = repository.trim_end_matches('/').to_owned();
    names::WORD.check(&name)?;
    if version
        .as_ref()
        .is_some_and(|it| semver::Version::parse(it.trim_start_matches('v')).is_err())
    {
        return Err("expected a chart's full version, such as \"1.2.3\"".to_owned());
    }
    match repository.strip_prefix("oci://") {
        Some(_) if version.is_none() => {
            return Err("a chart in a registry needs a `version`".to_owned());
        }
        Some(path) => names::REPOSITORY.check(&format!("{path}/{name}"))?,
        None if url_or_file(&repository)?.starts_with("file:") => {
            return Err(r#"a repository starts with https:// or oci://; for a local chart, write chart = "PATH""#.to_owned());
        }
        None => {}
    }
    Ok(ChartRequest::Named {
        repository,
        name,
        version,
    })
}
