//! Converts a plan to bytes, from which another process of the same architecture compiles an equivalent one.
//!
//! The bytes are the extent followed by the calls to a [`Builder`], each as four words: offset, length, count and stride.
//! A length of zero begins a repeat, or ends one if the count is zero too.

use crate::shape::{Node, Shape};
use crate::{Builder, LayoutError, Plan};

const WORD_BYTES: usize = size_of::<isize>();

fn encode_entry(bytes: &mut Vec<u8>, offset: isize, len: usize, count: usize, stride: isize) {
    bytes.extend([offset, len as isize, count as isize, stride].map(isize::to_ne_bytes).as_flattened());
}

fn encode_node(bytes: &mut Vec<u8>, node: &Node, origin: isize) {
    match &node.shape {
        _ if node.is_leaf() => node.for_each_strided(origin, 0..node.size, &mut |group| {
            encode_entry(bytes, group.offset, group.len, group.count, group.stride)
        }),
        Shape::Repeat(repeat) => {
            encode_entry(bytes, 0, 0, repeat.count, repeat.stride);
            encode_node(bytes, &repeat.child, origin);
            encode_entry(bytes, 0, 0, 0, 0);
        }
        Shape::List(list) => {
            list.offsets.iter().for_each(|&offset| encode_node(bytes, &list.child, origin + offset as isize))
        }
        Shape::Sequence(parts) => parts.iter().for_each(|part| encode_node(bytes, &part.node, origin + part.offset)),
        Shape::Block | Shape::Indexed(_) => unreachable!("these shapes are leaves"),
    }
}

impl Plan {
    /// Appends the encoded plan to `bytes`.
    pub fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.extent().to_ne_bytes());
        if self.size() > 0 {
            encode_node(bytes, &self.root, self.origin);
        }
    }

    /// Compiles the result of [`Self::encode`].
    pub fn decode(bytes: &[u8]) -> Result<Self, LayoutError> {
        let (extent, words) = bytes.as_chunks::<WORD_BYTES>().0.split_first().ok_or(LayoutError::UnbalancedRepeat)?;
        let (entries, mut builder) = (words.as_chunks::<4>().0, Builder::new());
        builder.reserve(entries.len());
        for entry in entries {
            match entry.map(isize::from_ne_bytes) {
                [_, 0, 0, _] => builder.end_repeat(),
                [_, 0, count, stride] => builder.begin_repeat(count as usize, stride),
                [offset, len, count, stride] => builder.add_blocks(offset, len as usize, count as usize, stride),
            }
        }
        builder.finish(isize::from_ne_bytes(*extent))
    }
}
