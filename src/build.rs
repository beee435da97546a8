//! Links the program against the C library in `OUTRIGGER_SYSROOT`, so that it runs on older systems than this one.

fn main() {
    println!("cargo::rerun-if-env-changed=OUTRIGGER_SYSROOT");
    let Some(sysroot) = std::env::var("OUTRIGGER_SYSROOT").ok().filter(|path| !path.is_empty()) else { return };
    let libraries = format!("{sysroot}/usr/lib64");
    // The compiler's own libgcc_s needs newer symbols, but the one beside the older library is loaded in its place.
    let flags = [&format!("--sysroot={sysroot}"), "-B", &libraries, "-L", &libraries, "-Wl,--allow-shlib-undefined"];
    flags.iter().for_each(|flag| println!("cargo::rustc-link-arg-bins={flag}"));
}
