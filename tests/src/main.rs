//! The lab from a terminal. `tests/lab` builds this and runs it as root.

use std::{
    env,
    process::{Command, ExitCode},
};

use kbundle_tests::{Host, Lab, Upstream, bench, prove_cluster};

const USAGE: &str = "\
usage: tests/lab enter HOST [COMMAND...]  run a shell or a command on a host of the lab that is up
       tests/lab clean                    remove a lab that was kept or killed
       tests/lab prepare                  fill the cache ahead of the first test
       tests/lab demo [WORKERS]           what tests/demo runs, with $KBUNDLE_BIN
       tests/lab bench [SECTION...]       what tests/bench runs, with $KBUNDLE_BIN";

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["enter", host] => return enter(host, "bash", &[]),
        ["enter", host, program, ref arguments @ ..] => return enter(host, program, arguments),
        ["clean"] => Lab::clean(),
        ["prepare"] => Lab::prepare(),
        ["demo"] => demo(2),
        ["demo", workers] if let Ok(workers) = workers.parse() => demo(workers),
        ["bench", ref names @ ..] => return benchmark(names),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

fn enter(name: &str, program: &str, arguments: &[&str]) -> ExitCode {
    let Some(host) = Host::find(name).filter(Host::is_on) else {
        eprintln!("No lab host called {name} is up. Set KBUNDLE_LAB_KEEP=1 to keep a test's lab.");
        return ExitCode::FAILURE;
    };
    let terminal = env::var_os("TERM").map(|term| ("TERM", term));
    let status = host
        .command(program)
        .args(arguments)
        .envs(terminal)
        .status()
        .unwrap();
    status
        .code()
        .map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8))
}

fn benchmark(names: &[&str]) -> ExitCode {
    match bench::sections(names) {
        Ok(sections) => {
            bench::run(&sections);
            ExitCode::SUCCESS
        }
        Err(unknown) => {
            eprintln!("There is no section {unknown}. Name any of these, or none for all:");
            for section in bench::SECTIONS {
                eprintln!("  {:12} {}", section.name, section.about);
            }
            ExitCode::from(2)
        }
    }
}

fn demo(workers: usize) {
    Lab::prepare();
    let lab = Lab::new();
    show(
        "kbundle build -f kbundle.toml -o bundle.kb",
        &mut Upstream::start().build_command(&lab.path("")),
    );

    let names = (1..=3).map(|number| format!("cp{number}"));
    let names: Vec<_> = names
        .chain((1..=workers).map(|number| format!("w{number}")))
        .collect();
    println!("\nBooting {} hosts with no route out", names.len());
    let hosts: Vec<_> = names.iter().map(|name| lab.boot(name)).collect();
    lab.list(&hosts, 3);
    for line in ["apply bundle.kb --dry-run", "apply bundle.kb"] {
        show(
            &format!("kbundle {line}"),
            &mut lab.kbundle_command(line.split(' ')),
        );
    }

    show("kbundle status", &mut lab.kbundle_command(["status"]));
    prove_cluster(&hosts[0], &Vec::from_iter(names.iter().map(String::as_str)));
    println!("\nA pod on every node resolved a Service by DNS");
    show(
        "kubectl get nodes",
        hosts[0].command("kubectl").args(["get", "nodes"]),
    );
}

/// Runs a command straight on the terminal.
fn show(title: &str, command: &mut Command) {
    println!("\n$ {title}");
    let terminal = ["TERM", "LANG", "NO_COLOR"]
        .into_iter()
        .filter_map(|name| Some((name, env::var_os(name)?)));
    let status = command.envs(terminal).status().unwrap();
    assert!(status.success(), "{title}: {status}");
}
