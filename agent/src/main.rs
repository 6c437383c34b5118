fn main() -> std::process::ExitCode {
    testbed_agent::helper_main().unwrap_or_else(|| testbed_agent::main(std::env::args_os().skip(1)))
}
