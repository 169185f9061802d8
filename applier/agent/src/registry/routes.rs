//! Answers from the store's list of images. The store's other blobs may hold secrets, and are never served.

use std::{
    collections::BTreeSet,
    fs::File,
    os::unix::fs::MetadataExt,
    sync::{Arc, Mutex, PoisonError},
    time::SystemTime,
};

use anyhow::Result;
use kbundle_bundles::Digest;
use kbundle_protocol::{HostImage, ImageSet, MANIFEST_TYPE};
use serde_json::json;
use ureq::http::StatusCode;

use super::{
    http::{Body, Request, Response},
    misses,
};
use crate::{host::files, install::images, store::Store};

pub struct Registry {
    store: Store,
    list: Mutex<CachedList>,
}

#[derive(Default)]
struct CachedList {
    /// The inode and the time of the file that was read.
    version: Option<(u64, SystemTime)>,
    set: Option<Arc<ImageSet>>,
}

/// A name's repository, and its tag or digest.
fn split(name: &str) -> (&str, &str) {
    name.split_once('@')
        .or(name.rsplit_once(':'))
        .unwrap_or((name, ""))
}

fn unknown(code: &str) -> Response {
    Response::error(StatusCode::NOT_FOUND, code, "this node does not have it")
}

impl Registry {
    pub fn new(store: Store) -> Self {
        Self {
            store,
            list: Mutex::default(),
        }
    }

    pub fn answer(&self, request: &Request) -> Response {
        if !["GET", "HEAD"].contains(&request.method) {
            return Response::error(
                StatusCode::METHOD_NOT_ALLOWED,
                "UNSUPPORTED",
                "this registry is read-only",
            );
        }
        self.route(request).unwrap_or_else(|error| {
            eprintln!("{error:#}");
            // After any other status, some versions of containerd do not try the next source.
            unknown("UNKNOWN")
        })
    }

    fn list(&self) -> Result<Option<Arc<ImageSet>>> {
        let path = self.store.image_list();
        let version = path
            .metadata()
            .and_then(|it| Ok((it.ino(), it.modified()?)))
            .ok();
        let mut list = self.list.lock().unwrap_or_else(PoisonError::into_inner);
        if list.version != version {
            *list = CachedList {
                version,
                set: files::read_unless_damaged(&path)?.map(Arc::new),
            };
        }
        Ok(list.set.clone())
    }

    fn route(&self, request: &Request) -> Result<Response> {
        let set = self.list()?;
        let images = set.as_ref().map_or(&[][..], |set| &set.images);
        let names = || {
            images
                .iter()
                .flat_map(|image| &image.names)
                .map(|name| split(name))
        };
        let path = match request.path {
            "/v2" | "/v2/" => return Ok(Response::json(StatusCode::OK, json!({}))),
            "/v2/_catalog" => {
                let repositories: BTreeSet<_> =
                    crate::trees::tree(names().map(|(repository, _)| repository));
                return Ok(Response::json(
                    StatusCode::OK,
                    json!({"repositories": repositories}),
                ));
            }
            path => path.strip_prefix("/v2/").unwrap_or_default(),
        };
        let [reference, kind, name] = Vec::from_iter(path.rsplitn(3, '/'))[..] else {
            return Ok(unknown("NAME_UNKNOWN"));
        };
        // containerd says which registry it means. Other clients put that at the start of the name.
        let registry = request
            .query
            .split('&')
            .find_map(|it| it.strip_prefix("ns="));
        let registry = registry.map(|it| {
            it.replace("%3A", ":")
                .replace("%5B", "[")
                .replace("%5D", "]")
        });
        let repository = registry
            .as_ref()
            .map_or(name.to_owned(), |registry| format!("{registry}/{name}"));
        let mut own = images
            .iter()
            .filter(|image| image.names.iter().any(|it| split(it).0 == repository));
        let digest = reference.parse::<Digest>().ok();
        match kind {
            "tags" if reference == "list" && own.next().is_some() => {
                let tags = names().filter(|(own, tag)| *own == repository && !tag.contains(':'));
                let tags: BTreeSet<_> = crate::trees::tree(tags.map(|(_, tag)| tag));
                Ok(Response::json(
                    StatusCode::OK,
                    json!({"name": name, "tags": tags}),
                ))
            }
            "blobs" => match own
                .flat_map(HostImage::blobs)
                .find(|blob| Some(blob.digest) == digest)
            {
                Some(blob) => self.stored(blob.digest, "application/octet-stream"),
                None => Ok(unknown("BLOB_UNKNOWN")),
            },
            "manifests" => {
                let name = format!(
                    "{repository}{}{reference}",
                    if digest.is_some() { '@' } else { ':' }
                );
                let image = own.find(|it| {
                    it.names.contains(&name)
                        || digest.is_some_and(|digest| digest == it.manifest_digest())
                });
                let response = image
                    .map(|image| self.manifest(image, digest))
                    .transpose()?
                    .flatten();
                // Only containerd's first question about an image is a HEAD.
                if registry.is_some() && request.method == "HEAD" {
                    let outcome = match set.as_deref().zip(image).filter(|_| response.is_some()) {
                        Some((set, image)) => self.restore(set, image),
                        None => misses::note(&self.store, &name),
                    };
                    outcome.unwrap_or_else(|error| eprintln!("{name}: {error:#}"));
                }
                Ok(response.unwrap_or_else(|| unknown("MANIFEST_UNKNOWN")))
            }
            _ => Ok(unknown("NAME_UNKNOWN")),
        }
    }

    /// For a tag, the manifest that the image was imported with.
    fn manifest(&self, image: &HostImage, digest: Option<Digest>) -> Result<Option<Response>> {
        let own = image.manifest_digest();
        if digest.is_none_or(|digest| digest == own) {
            return Ok(Some(Response {
                status: StatusCode::OK,
                media_type: MANIFEST_TYPE.to_owned(),
                digest: Some(own),
                body: Body::Bytes(image.manifest()),
            }));
        }
        let upstreams = image
            .documents
            .iter()
            .find(|it| Some(it.digest) == digest && self.store.has(it.blob()));
        upstreams
            .map(|it| self.stored(it.digest, &it.media_type))
            .transpose()
    }

    /// The client checks it against its digest.
    fn stored(&self, digest: Digest, media_type: &str) -> Result<Response> {
        Ok(Response {
            status: StatusCode::OK,
            media_type: media_type.to_owned(),
            digest: Some(digest),
            body: Body::File(File::open(self.store.blob(digest))?),
        })
    }

    /// Imports an image that containerd has lost. Upstream's manifest names compressed layers, which the store lacks;
    /// containerd asks for none of them once it has the image unpacked.
    fn restore(&self, set: &ImageSet, image: &HostImage) -> Result<()> {
        let alone = ImageSet {
            socket: set.socket.clone(),
            root: set.root.clone(),
            snapshotter: set.snapshotter.clone(),
            images: vec![image.clone()],
        };
        images::restore_listed(&self.store, &alone)
    }
}
