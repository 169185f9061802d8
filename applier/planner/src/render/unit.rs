//! systemd units.

use kbundle_protocol::{HEADER, HostFile, Part, PartKind, Run, Service};

pub struct Unit<'a> {
    pub name: &'a str,
    pub description: &'a str,
    /// Lines for the `[Unit]` section.
    pub order: &'a [&'a str],
    pub command: Vec<String>,
    /// Lines for the `[Service]` section.
    pub settings: &'a [&'a str],
    /// Environment variables that hold further arguments.
    pub variables: &'a [&'a str],
    pub run: Run,
}

impl Unit<'_> {
    pub fn with_files(self, kind: PartKind, mut files: Vec<HostFile>) -> Part {
        let lines = |lines: &[&str]| {
            lines
                .iter()
                .map(|line| format!("{line}\n"))
                .collect::<String>()
        };
        let (program, arguments) = self.command.split_at(1);
        // Variables go first: of a repeated flag the last wins, and that should be the inventory's.
        let words = program
            .iter()
            .map(|word| quote(word))
            .chain(self.variables.iter().map(|name| format!("${name}")));
        let words: Vec<_> = words
            .chain(arguments.iter().map(|word| quote(word)))
            .collect();
        let text = format!(
            "{HEADER}[Unit]\nDescription={}\nStartLimitIntervalSec=0\n{}\n[Service]\nExecStart={}\n{}\n[Install]\nWantedBy=multi-user.target\n",
            self.description,
            lines(self.order),
            words.join(" "),
            lines(self.settings),
        );
        files.push(HostFile::public(
            format!("/etc/systemd/system/{}", self.name),
            text,
        ));
        Part {
            kind,
            files,
            service: Some(Service {
                unit: self.name.to_owned(),
                run: self.run,
            }),
        }
    }
}

/// One word of a command line, in which systemd expands nothing.
pub fn quote(word: &str) -> String {
    if !word.is_empty()
        && word
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_=/.,:".contains(c))
    {
        return word.to_owned();
    }
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '%' | '$' => format!("{c}{c}"),
        c if c.is_ascii_control() => format!("\\x{:02x}", c as u8),
        c => c.to_string(),
    };
    format!("\"{}\"", word.chars().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_stays_one_word() {
        assert_eq!(super::quote("--a=b,c"), "--a=b,c");
        assert_eq!(
            super::quote("a \"$X\" 10%\n[Unit]\\"),
            r#""a \"$$X\" 10%%\x0a[Unit]\\""#
        );
    }
}
