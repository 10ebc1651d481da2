//! Finds libtpu where JAX would, without starting Python.

use std::env::{current_exe, split_paths, var_os};
use std::path::{Path, PathBuf};

/// The file that `TPU_LIBRARY_PATH` names, or else the library of the `libtpu` Python package.
pub fn find_library() -> Option<PathBuf> {
    let is_another = |path: &PathBuf| path.is_file() && !path.ends_with("libtpusim_pjrt.so");
    let in_packages =
        || package_folders().into_iter().map(|it| it.join("libtpu/libtpu.so")).find(is_another);
    var_os("TPU_LIBRARY_PATH").map(PathBuf::from).filter(is_another).or_else(in_packages)
}

/// `PYTHONPATH`, then the packages of this program's own prefix, of the Python on `PATH` and of
/// the user.
fn package_folders() -> Vec<PathBuf> {
    let listed = |name| var_os(name).map_or(Vec::new(), |list| split_paths(&list).collect());
    let python =
        listed("PATH").into_iter().map(|folder| folder.join("python3")).find(|it| it.exists());
    let programs = current_exe().into_iter().chain(python);
    let prefixes = programs.filter_map(|program| Some(program.parent()?.parent()?.to_owned()));
    let prefixes = prefixes.chain(std::env::home_dir().map(|home| home.join(".local")));
    let versions = prefixes.flat_map(|prefix| entries(&prefix.join("lib")));
    let pythons = versions.filter(|it| {
        it.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python3"))
    });
    let packages =
        pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|it| python.join(it)));
    listed("PYTHONPATH").into_iter().chain(packages).collect()
}

/// Whether any PCI device is a TPU. Without one, libtpu must be kept from asking a cloud's
/// metadata server what it has.
pub fn has_chips_on_the_bus() -> bool {
    const GOOGLE: &str = "0x1ae0";
    const TPUS: [&str; 7] = ["0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x0083"];
    let read = |device: &Path, name| std::fs::read_to_string(device.join(name)).unwrap_or_default();
    let is_tpu = |it: PathBuf| {
        read(&it, "vendor").trim() == GOOGLE && TPUS.contains(&read(&it, "device").trim())
    };
    entries(Path::new("/sys/bus/pci/devices")).any(is_tpu)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}
