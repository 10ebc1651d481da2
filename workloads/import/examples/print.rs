//! Prints each StableHLO file named on the command line as the module that it becomes.

fn main() -> std::io::Result<()> {
    for path in std::env::args().skip(1) {
        match tpusim_import::read_stablehlo(&std::fs::read(&path)?) {
            Ok(module) => println!("{module}"),
            Err(error) => eprintln!("{path}: {error}"),
        }
    }
    Ok(())
}
