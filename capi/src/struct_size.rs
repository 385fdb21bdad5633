//! Reads and writes the structs that start with `struct_size`, whichever released header the caller was built with.
//!
//! To extend a struct, append fields, and let a zero in an input field select the released behaviour. The struct must
//! grow, because a field in its trailing padding could not be detected. At a release, add the new size to
//! `released.rs`.

use std::ptr::NonNull;

use tandem_standalone::{Error, Result};

use crate::checks::check_non_null;

/// A struct to which later headers may append fields.
///
/// # Safety
/// The type is `repr(C)` and starts with `struct_size: usize`. Each released size is the size of a struct that
/// consisted of its leading fields.
pub unsafe trait Extensible: Copy {
    /// The `sizeof` of the struct in each released header, oldest first.
    const RELEASED_SIZES: &[usize];
}

macro_rules! released_sizes {
    ($($type:ty: [$($size:literal),+];)*) => {$(
        // SAFETY: the assertion checks the first field and the sizes, and `tests/programs/released/struct_sizes.c`
        // checks the other fields against the released header.
        unsafe impl Extensible for $type {
            const RELEASED_SIZES: &[usize] = &[$($size),+];
        }
        const _: () = assert!(std::mem::offset_of!($type, struct_size) == 0 $(&& $size <= size_of::<$type>())+);
    )*};
}

pub(crate) use released_sizes;

/// A caller's struct whose `struct_size` has been validated.
pub struct CallerStruct<T> {
    pointer: NonNull<T>,
    struct_size: usize,
}

impl<T: Extensible> CallerStruct<T> {
    /// Rejects a null pointer and an unknown size. The size of a newer header is unknown too: this library would
    /// ignore the appended input fields, and leave appended output fields, such as callbacks, uninitialized.
    ///
    /// # Safety
    /// `pointer` is null, or points to a `struct_size` and stays valid for that many bytes while the result is used.
    #[inline]
    pub unsafe fn new(pointer: *const T, parameter: &str) -> Result<Self> {
        let pointer = check_non_null(pointer, parameter)?;
        // SAFETY: the pointer is not null, so it points to a `struct_size`.
        let struct_size = unsafe { pointer.cast::<usize>().read() };
        if struct_size == size_of::<T>() || T::RELEASED_SIZES.contains(&struct_size) {
            Ok(Self { pointer, struct_size })
        } else {
            Err(Self::describe_invalid_size(parameter, struct_size))
        }
    }

    #[cold]
    fn describe_invalid_size(parameter: &str, struct_size: usize) -> Error {
        let older = T::RELEASED_SIZES.iter().filter(|&&size| size != size_of::<T>());
        let older: String = older.map(|size| format!("{size} or ")).collect();
        let hint =
            if struct_size > size_of::<T>() { "; the program's tandem.h may be newer than libtandem.so" } else { "" };
        Error::Argument(format!(
            "`{parameter}->struct_size` is {struct_size}; expected the struct's sizeof, {older}{}{hint}",
            size_of::<T>()
        ))
    }

    /// Returns the caller's fields, with defaults for those that its header lacks.
    #[inline]
    pub fn read(&self) -> T
    where
        T: Default,
    {
        let mut value = T::default();
        // SAFETY: `new` requires the source to be valid for `struct_size` bytes, and `value` is a whole `T`.
        unsafe { self.copy_fields(self.pointer, NonNull::from_mut(&mut value)) };
        value
    }

    /// Writes the fields that the caller's header has. Its `struct_size` is unchanged, so it can reuse the struct.
    ///
    /// # Safety
    /// The caller's struct is writable.
    #[inline]
    pub unsafe fn write(&self, value: T) {
        // SAFETY: `value` is a whole `T`, and the destination is writable for `struct_size` bytes.
        unsafe { self.copy_fields(NonNull::from_ref(&value), self.pointer) };
    }

    /// Copies the bytes after the `struct_size` field, up to the caller's size.
    ///
    /// # Safety
    /// Both pointers are valid for `self.struct_size` bytes, and do not overlap.
    #[inline(always)]
    unsafe fn copy_fields(&self, source: NonNull<T>, destination: NonNull<T>) {
        const OFFSET: usize = size_of::<usize>();
        // SAFETY: `new` accepted only sizes that include the first field and end at a field boundary.
        let copy = |size: usize| unsafe {
            source.cast::<u8>().add(OFFSET).copy_to_nonoverlapping(destination.cast::<u8>().add(OFFSET), size - OFFSET);
        };
        // The usual size is a constant, which compiles to moves instead of a call of `memcpy`.
        if self.struct_size == size_of::<T>() { copy(size_of::<T>()) } else { copy(self.struct_size) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A struct that was released with one field after `struct_size`, and has gained another.
    #[derive(Clone, Copy, Default)]
    #[repr(C)]
    struct Extended {
        struct_size: usize,
        released: usize,
        appended: usize,
    }

    released_sizes! { Extended: [16]; }

    const SENTINEL: usize = 0x5e5e;

    /// Reads the struct in `memory`, then writes 1 and 2 to its fields. Returns the values that were read.
    fn read_and_write(memory: &mut [usize; 4]) -> Result<[usize; 2]> {
        // SAFETY: `memory` is writable, and at least as large as every size that the tests put in it.
        unsafe {
            let caller_struct = CallerStruct::<Extended>::new(memory.as_mut_ptr().cast(), "argument")?;
            let Extended { released, appended, .. } = caller_struct.read();
            caller_struct.write(Extended { struct_size: size_of::<Extended>(), released: 1, appended: 2 });
            Ok([released, appended])
        }
    }

    #[test]
    fn released_size_reads_default_for_appended_field_and_does_not_write_it() {
        let mut memory = [16, 7, SENTINEL, SENTINEL];
        assert_eq!(read_and_write(&mut memory).unwrap(), [7, 0]);
        assert_eq!(memory, [16, 1, SENTINEL, SENTINEL]);
    }

    #[test]
    fn current_size_reads_and_writes_every_field() {
        let mut memory = [24, 7, 8, SENTINEL];
        assert_eq!(read_and_write(&mut memory).unwrap(), [7, 8]);
        assert_eq!(memory, [24, 1, 2, SENTINEL]);
    }

    #[test]
    fn unknown_size_is_rejected_with_the_accepted_sizes() {
        let newer = "; the program's tandem.h may be newer than libtandem.so";
        for (size, hint) in [(0, ""), (8, ""), (20, ""), (32, newer)] {
            let mut memory = [size, 7, 8, 9];
            let expected = format!("`argument->struct_size` is {size}; expected the struct's sizeof, 16 or 24{hint}");
            assert_eq!(read_and_write(&mut memory).unwrap_err().to_string(), expected);
            assert_eq!(memory, [size, 7, 8, 9]);
        }
    }
}
