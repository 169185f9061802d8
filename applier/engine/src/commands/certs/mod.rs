//! `certs`: when each node's certificates expire, and their renewal.

mod renew;

use kbundle_planner::{Problem, checks::certificates::problems, model::Certificate};
pub use renew::renew_certificates;
use serde::Serialize;

use crate::{fleet::Access, observe::vitals, operator::Error, session::with_hosts};

#[derive(Debug, Serialize)]
pub struct Certificates {
    pub certificates: Vec<Certificate>,
    pub problems: Vec<Problem>,
}

pub async fn certificates(access: &Access<'_>) -> Result<Certificates, Error> {
    with_hosts(access, false, async |session| {
        let (mut hosts, mut found) = session.look(vitals::hosts(session)).await?;
        hosts.retain(|health| health.host.selected || !health.host.config.managed);
        found.extend(hosts.iter().flat_map(problems));
        Ok(Certificates {
            certificates: hosts
                .into_iter()
                .flat_map(|health| health.certificates)
                .collect(),
            problems: Problem::merged(found),
        })
    })
    .await
}
