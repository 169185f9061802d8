fn main() -> std::process::ExitCode {
    kbundle_agent::main()
}
