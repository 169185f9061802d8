//! A step as it is shown, run and explained.

use anyhow::Result;
use futures_util::{FutureExt, future::LocalBoxFuture};
use kbundle_planner::{
    Problem,
    plan::{Step, StepId},
};

use super::cause::Cause;

/// Gives each step of one command's plan its meaning.
pub trait Executor<T> {
    /// Making an operation changes nothing, so a dry run makes them too.
    fn operation<'s>(&'s self, id: StepId, step: &'s Step<T>) -> Operation<'s>;

    /// After Ctrl-C, takes back what must not stay. It gets a few seconds, and a second Ctrl-C ends it.
    async fn clean_up(&self) -> Result<()> {
        Ok(())
    }

    /// What stays when [`Self::clean_up`] did not succeed.
    fn left_behind(&self) -> Option<Problem> {
        None
    }
}

pub struct Operation<'a> {
    /// Scripts rely on it.
    pub name: &'static str,
    pub title: String,
    /// Awaited before the step starts, for what the plan cannot name. With `false`, the step is skipped.
    pub ready: Option<LocalBoxFuture<'a, bool>>,
    pub effect: LocalBoxFuture<'a, Result<()>>,
    pub remedies: Remedies,
}

/// What the operator should do when a step fails.
#[derive(Default)]
pub struct Remedies {
    usual: Option<String>,
    special: Option<(Cause, String)>,
}

impl<'a> Operation<'a> {
    /// `effect` must do nothing until it is awaited, as is so of an `async` block or function.
    pub fn new(
        name: &'static str,
        title: impl Into<String>,
        effect: impl Future<Output = Result<()>> + 'a,
    ) -> Self {
        Self {
            name,
            title: title.into(),
            ready: None,
            effect: effect.boxed_local(),
            remedies: Remedies::default(),
        }
    }

    /// Sets the remedy for a failure that has no known [`Cause`].
    pub fn remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedies.usual = Some(remedy.into());
        self
    }

    /// Sets a remedy in place of this cause's own.
    pub fn remedy_for(mut self, cause: Cause, remedy: impl Into<String>) -> Self {
        self.remedies.special = Some((cause, remedy.into()));
        self
    }

    pub fn once(mut self, ready: impl Future<Output = bool> + 'a) -> Self {
        self.ready = Some(ready.boxed_local());
        self
    }

    /// Has the step do this first.
    pub fn preceded_by(self, first: impl Future<Output = Result<()>> + 'a) -> Self {
        let effect = self.effect;
        let both = async {
            first.await?;
            effect.await
        };
        Self {
            effect: both.boxed_local(),
            ..self
        }
    }
}

impl Remedies {
    pub fn of(&self, error: &anyhow::Error) -> &str {
        match (Cause::of(error), &self.special) {
            (Some(cause), Some((special, remedy))) if cause == *special => remedy,
            (Some(cause), _) => cause.remedy(),
            (None, _) => (self.usual.as_deref())
                .unwrap_or("put that right, then run the same command again: it resumes"),
        }
    }
}
