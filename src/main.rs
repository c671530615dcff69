fn main() -> std::process::ExitCode {
    triton_provisioner::cli::main()
}
