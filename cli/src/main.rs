fn main() -> std::process::ExitCode {
    testbed::main()
}
