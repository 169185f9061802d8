//! A TOML file as people save it, and errors that point into it.

use std::{
    fs::File,
    io::Read,
    ops::Range,
    path::{Path, PathBuf},
};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use kbundle_bundles::{limits, printable};
use serde::de::DeserializeOwned;

use crate::limits::SETTINGS;

/// How serde's message starts.
const UNKNOWN_KEY: &str = "unknown field `";

/// A problem with a file, ready to show on a terminal.
#[derive(Debug, thiserror::Error)]
#[error("{shown}")]
pub struct Error {
    shown: String,
    /// Without the place and the excerpt.
    pub(crate) message: String,
}

#[derive(Debug, Clone)]
pub struct Source {
    path: PathBuf,
    text: String,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, Error> {
        if path.is_dir() {
            return Err(whole_file_error(path, "it is a directory; name a file"));
        }
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(limits::LISTING + 1).read_to_end(&mut bytes))
            .map_err(|error| whole_file_error(path, &format!("can't read it: {error}")))?;
        if bytes.len() as u64 > limits::LISTING {
            return Err(too_large(path, limits::LISTING));
        }
        Self::from_bytes(path, &bytes)
    }

    /// `path` is for messages and for [`Source::resolve`].
    pub fn from_bytes(path: &Path, bytes: &[u8]) -> Result<Self, Error> {
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        let is_stray = |it: char| it == '\0' || (is_malformed && it == char::REPLACEMENT_CHARACTER);
        if let Some((readable, _)) = text.split_once(is_stray) {
            let line = readable.matches('\n').count() + 1;
            let message = format!(
                "not UTF-8, or UTF-16 with a byte-order mark, at line {line}; save it as UTF-8"
            );
            return Err(whole_file_error(path, &message));
        }
        // Locks pin hooks and manifests as this reads them, so it must not change.
        Ok(Self {
            path: path.into(),
            text: text.trim_start_matches('\u{feff}').replace("\r\n", "\n"),
        })
    }

    /// Refuses a file that is too large to be settings. Parsing takes many times a file's size in memory.
    pub(crate) fn check_size(&self) -> Result<(), Error> {
        match self.text.len() > SETTINGS {
            true => Err(too_large(&self.path, SETTINGS as u64)),
            false => Ok(()),
        }
    }

    /// Each line with its number, also where line ends are mixed.
    pub(crate) fn lines(&self) -> impl Iterator<Item = (usize, &str)> {
        (1..).zip(self.text.split(['\n', '\r']))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        toml::from_str(&self.text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let mut message = self.explain(error.message(), span.clone());
            if is_misplaced::<T>(error.message()) {
                message += "; if it is the top-level key, move it above the first [table]";
            }
            self.error(span, message)
        })
    }

    /// An error that shows the line with `span`. An empty span at 0 stands for the whole file.
    pub fn error(&self, span: Range<usize>, message: impl std::fmt::Display) -> Error {
        let mut error = self.error_without_excerpt(span.clone(), message);
        // A value's own reader can say so only in words.
        let is_about_a_secret = ["password", "credentials"]
            .iter()
            .any(|it| error.message.contains(it));
        if let Some(excerpt) = self.excerpt(span).filter(|_| !is_about_a_secret) {
            error.shown += &printable(&format!("\n{excerpt}"));
        }
        error
    }

    /// For a line that is known to hold a secret.
    pub(crate) fn error_without_excerpt(
        &self,
        span: Range<usize>,
        message: impl std::fmt::Display,
    ) -> Error {
        let message = message.to_string().replace('\t', " ");
        let Some((number, before, _)) = self.line_at(&span) else {
            return whole_file_error(&self.path, &message);
        };
        let (path, column) = (self.path.display(), before.chars().count() + 1);
        Error {
            shown: printable(&format!("{path}:{number}:{column}: {message}")),
            message,
        }
    }

    /// The number of the line where `span` starts, and its text before and after that place.
    fn line_at(&self, span: &Range<usize>) -> Option<(usize, &str, &str)> {
        let (before, after) = self
            .text
            .split_at_checked(span.start)
            .filter(|_| span.end > 0)?;
        let number = before.matches('\n').count() + 1;
        Some((
            number,
            before.rsplit('\n').next()?,
            after.split('\n').next()?,
        ))
    }

    /// `None` for a line that may hold a secret.
    fn excerpt(&self, span: Range<usize>) -> Option<String> {
        let (number, before, after) = self.line_at(&span)?;
        if may_hold_secret(&format!("{before}{after}")) {
            return None;
        }
        let shown = |text: &str| printable(text).replace('\t', " ");
        let marked = shown(after.get(..span.len()).unwrap_or(after));
        let (before, after) = (shown(before), shown(after));
        let span = before.len()..before.len() + marked.len();
        let line = Snippet::source(before + &after)
            .line_start(number)
            .annotation(AnnotationKind::Primary.span(span));
        let group = Group::with_level(Level::ERROR).element(line);
        Some(Renderer::plain().term_width(80).render(&[group]))
    }

    /// A path written in this file: relative to the file, with `~` for the home directory.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => self.path.parent().unwrap_or(Path::new("")).join(path),
        }
    }

    /// Rewords serde's and toml's messages, and adds the likely fix.
    fn explain(&self, message: &str, span: Range<usize>) -> String {
        for (prefix, noun) in [(UNKNOWN_KEY, "key"), ("unknown variant `", "value")] {
            if let Some((found, expected)) = message
                .strip_prefix(prefix)
                .and_then(|it| it.split_once("`, "))
            {
                return match closest(found, expected.split('`').skip(1).step_by(2)) {
                    Some(meant) => format!("unknown {noun} `{found}`; did you mean `{meant}`?"),
                    None => format!("unknown {noun} `{found}`; {expected}"),
                };
            }
        }
        if message.starts_with("carriage return") {
            return "a line ends in CR alone; save the file with LF or CRLF".to_owned();
        }
        if ["recursion limit", "cannot recurse further"]
            .iter()
            .any(|it| message.starts_with(it))
        {
            return "this is nested deeper than the limit of 80 levels".to_owned();
        }
        let line_start = self.text.get(..span.start).and_then(|it| it.rfind('\n'));
        let line = self.text[line_start.map_or(0, |at| at + 1)..]
            .lines()
            .next();
        let line = line.unwrap_or_default();

        if may_hold_secret(line) && message.starts_with("invalid ") {
            return "this value has the wrong form; text goes in quotes".to_owned();
        }
        match fix(message, line, self.text.get(span).unwrap_or_default()) {
            Some(fix) if !may_hold_secret(line) => fix,
            _ => message.replace("missing field", "missing key"),
        }
    }
}

/// Whether `message` is about a key that its table does not know, and the top of the file does.
fn is_misplaced<T: DeserializeOwned>(message: &str) -> bool {
    let key = message
        .strip_prefix(UNKNOWN_KEY)
        .and_then(|it| it.split_once("`, "));
    key.is_some_and(|(key, _)| {
        let alone = toml::Table::from_iter([(key.to_owned(), 0.into())]).to_string();
        !toml::from_str::<T>(&alone).is_err_and(|error| error.message().starts_with(UNKNOWN_KEY))
    })
}

pub(crate) fn needs_quotes(text: &str) -> String {
    format!("this value needs quotes: write \"{text}\"")
}

/// What to write in place of a common slip. `marked` is the part of `line` that `message` is about.
fn fix(message: &str, line: &str, marked: &str) -> Option<String> {
    let (key, value) = line.split_once('=').unwrap_or((line, ""));
    let value = value.split('#').next().unwrap_or_default().trim();
    let is_bare = |text: &str| !text.is_empty() && !text.contains(['"', '\'', '[', '{', ' ']);
    let is_toml = toml::from_str::<toml::Table>(&format!("key = {value}")).is_ok();
    let expected = message
        .strip_prefix("invalid type: ")
        .and_then(|it| it.rsplit_once(", expected "));
    let quote = |text| Some(needs_quotes(text));
    match expected.map(|(_, expected)| expected) {
        Some(text) if text.contains("string") && is_bare(marked) => quote(marked),
        Some("a sequence") if line.trim_start().starts_with('[') => {
            Some(format!("this is one of a list: write [{}]", line.trim()))
        }
        Some("a sequence") => Some(format!("this is a list: write [{marked}]")),
        Some(table) if table.starts_with("struct ") => Some(format!(
            "this is a table: put its keys under [{}]",
            key.trim()
        )),
        Some(_)
            if marked.starts_with(['"', '\''])
                && ["u16", "u32", "usize", "boolean"]
                    .iter()
                    .any(|it| message.ends_with(it)) =>
        {
            Some(format!("{message}: leave the quotes out"))
        }
        _ if is_toml => None,
        _ if value.contains(['“', '”', '‘', '’']) => {
            Some("these quotes are curly: use straight ones".to_owned())
        }
        _ if value.contains('\\') => Some("text with backslashes goes in single quotes".to_owned()),
        _ if is_bare(value) => quote(value),
        _ => None,
    }
}

fn too_large(path: &Path, limit: u64) -> Error {
    let message = format!(
        "it is over the limit of {} MiB; is it the right file?",
        limit >> 20
    );
    whole_file_error(path, &message)
}

fn whole_file_error(path: &Path, message: &str) -> Error {
    Error {
        shown: printable(&format!("{}: {message}", path.display())),
        message: message.to_owned(),
    }
}

/// Whether a line sets a password or token, however misspelt, or has an address with credentials.
fn may_hold_secret(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    let mut keys = line
        .rsplit(['=', ':'])
        .skip(1)
        .filter_map(|it| it.split_whitespace().next_back());
    let mut urls = line.split("://").skip(1);
    let mut logins = line.rsplit('@').skip(1);
    keys.any(|key| {
        ["pass", "pasw", "token", "secret"]
            .iter()
            .any(|it| key.contains(it))
    }) || urls.any(|rest| rest.contains(['@', '?']))
        || logins.any(|login| login.contains(':') && !line.contains("@sha256:"))
}

fn closest<'a>(found: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let found = found.to_lowercase().replace('_', "-");
    known
        .map(|name| (strsim::damerau_levenshtein(&found, name), name))
        .filter(|(distance, name)| *distance <= name.len().div_ceil(3))
        .min()
        .map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default, PartialEq, serde::Deserialize)]
    #[serde(default, rename_all = "kebab-case", deny_unknown_fields)]
    struct Settings {
        version: String,
        node_ip: String,
        password: String,
    }

    fn parse(bytes: impl AsRef<[u8]>) -> Result<Settings, String> {
        Source::from_bytes(Path::new("a.toml"), bytes.as_ref())
            .and_then(|source| source.parse())
            .map_err(|error| error.to_string())
    }

    #[test]
    fn every_encoding_reads_alike() {
        let text = "\u{feff}version = \"é\"\r\n";
        let little: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &little, &big] {
            assert_eq!(parse(bytes).unwrap().version, "é");
        }
        for unmarked in [&little[2..], &big[2..]] {
            assert!(parse(unmarked).unwrap_err().contains("byte-order mark"));
        }
        assert!(
            parse(b"\na = \"\xe9\"")
                .unwrap_err()
                .contains("line 2; save it as UTF-8")
        );
    }

    #[test]
    fn a_misspelt_key_is_shown_with_the_right_one() {
        assert_eq!(
            parse("\nnode_ip = \"a\"").unwrap_err(),
            "a.toml:2:1: unknown key `node_ip`; did you mean `node-ip`?\n  |\n2 | node_ip = \"a\"\n  | ^^^^^^^"
        );
        assert!(
            parse("verison = \"a\"")
                .unwrap_err()
                .contains("mean `version`")
        );
    }

    #[test]
    fn a_bare_version_is_told_to_take_quotes() {
        for version in ["1.30", "1.34.3", "v1.34"] {
            let error = parse(format!("version = {version} # new")).unwrap_err();
            assert!(error.contains(&format!("write \"{version}\"")), "{error}");
        }
    }

    #[test]
    fn errors_hold_no_escapes_or_secrets() {
        assert!(
            !parse("\"\\u001b[2J\" = 1 # \x1b[2J")
                .unwrap_err()
                .contains('\x1b')
        );
        for line in [
            "password = 2718",
            "password = x2718",
            "passwd = '2718'",
            "pasword = '2718'",
            "password: 2718",
            "address = 'root:2718@a'",
            "url = \"https://a:2718@b\"",
        ] {
            assert!(!parse(line).unwrap_err().contains("2718"), "{line}");
        }
    }

    #[test]
    fn paths_are_relative_to_the_file() {
        let source = Source::from_bytes(Path::new("site/a.toml"), b"").unwrap();
        assert_eq!(source.resolve("a key"), Path::new("site/a key"));
        assert_eq!(source.resolve("/key"), Path::new("/key"));
        assert_eq!(
            source.resolve("~/key"),
            std::env::home_dir().unwrap().join("key")
        );
    }
}
