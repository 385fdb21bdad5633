fn main() {
    // Open MPI unloads components in `MPI_Finalize`, but the library's statics and destructors must outlive that.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libtandem.so");
    // A program may link one copy while Open MPI loads another. Each must refer only to its own functions and
    // statics.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
