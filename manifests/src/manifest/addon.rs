//! `[[addon]]`: manifests and charts to install.

use kbundle_bundles::{Audience, names};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::{
    ImageName,
    fields::{TextOr, audience, check},
    location::url_or_file,
    ready::{Ready, ReadyRequest},
};
use crate::{Error, Source, schema::shapes};

#[derive(Debug, Clone)]
pub struct AddonRequest {
    pub name: String,
    /// Its sources are then left to [`Self::completed`].
    pub ready: Option<ReadyRequest>,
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
    /// Default: that of `ready`.
    #[schemars(with = "Option<String>")]
    name: Option<Spanned<String>>,
    /// An add-on that kbundle knows, such as "metallb".
    #[schemars(with = "Option<String>")]
    ready: Option<Spanned<String>>,
    /// Another version of the `ready` add-on.
    #[schemars(with = "Option<String>")]
    version: Option<Spanned<String>>,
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
        let (whole, table) = (table.span(), table.into_inner());
        let Some(name) = table.name.or(table.ready.clone()) else {
            return Err(source.error(whole, "an add-on needs a `name`, or `ready`"));
        };
        let span = name.span();
        let known = table
            .ready
            .map(|it| check(source, it, |name: String| Ready::named(&name)))
            .transpose()?;
        let version = table
            .version
            .map(|it| {
                check(source, it, |text: String| match known {
                    Some(_) => full_version(&text).map(|()| text),
                    None => Err(
                        "`version` goes with `ready`; a chart's stands inside `chart = { … }`"
                            .to_owned(),
                    ),
                })
            })
            .transpose()?;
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
            name: label(name)?,
            ready: known.map(|addon| ReadyRequest { addon, version }),
            namespace: table
                .namespace
                .map(label)
                .transpose()?
                .or(known.map(|it| it.namespace.to_owned())),
            pod_network: table.pod_network || known.is_some_and(|it| it.is_pod_network),
            network_policy: table.network_policy || known.is_some_and(|it| it.enforces_policy),
            allow_pulls: table.allow_pulls,
            only: audience(table.only).map_err(|problem| source.error(span.clone(), problem))?,
            excluded: excluded.collect::<Result<_, _>>()?,
            chart: table.chart.map(|it| check(source, it, chart)).transpose()?,
            values: files(table.values)?,
            manifests: files(table.manifests)?,
        };
        let origins = [
            addon.chart.is_some(),
            !addon.manifests.is_empty(),
            known.is_some(),
        ];
        let problem = if origins.into_iter().filter(|&it| it).count() != 1 {
            "an add-on has either `manifests` or a `chart`, or is `ready`"
        } else if addon.completed(None).chart.is_none() && !addon.values.is_empty() {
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

fn full_version(text: &str) -> Result<(), String> {
    let parsed = semver::Version::parse(text.trim_start_matches('v'));
    parsed
        .map(drop)
        .map_err(|_| r#"expected a full version, such as "1.2.3""#.to_owned())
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
    version.as_deref().map_or(Ok(()), full_version)?;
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
