//! The collectives that only move data. A block is packed once, however many ranks read it.

use std::iter::once;
use std::ops::RangeInclusive;

use tandem_common_ucx::Buffer;

use super::{Part, Piece, Rounds, iter_other_ranks};
use crate::Blocks;
use crate::arguments::GatherScatter;
use crate::shared_link::SharedLink;

/// With a core per rank, the readers copy one piece of a long block while its writer packs the next.
const PIECE_BYTES: RangeInclusive<usize> = 12 << 10..=32 << 10;

impl<L: SharedLink> Rounds<'_, L> {
    /// The length of the pieces of blocks of which a rank publishes only one.
    #[inline(always)]
    fn get_whole_piece_len(self, max_len: usize) -> usize {
        match max_len {
            _ if L::IS_ATTEMPT => max_len,
            _ if max_len > self.lane.size.hot_bytes && self.link.has_dedicated_cores() => self
                .lane
                .get_piece_len((max_len / 8).next_multiple_of(64).clamp(*PIECE_BYTES.start(), *PIECE_BYTES.end()), 1),
            _ => self.lane.get_piece_len(max_len, 1),
        }
    }

    #[inline(always)]
    pub(super) fn publish_buffer(self, buffer: Buffer) -> impl Future<Output = ()> {
        self.publish(
            buffer.len(),
            #[inline(always)]
            move |payload| self.write_shared(&buffer, &payload),
        )
    }

    #[inline(always)]
    pub(super) fn read_into(self, source: usize, buffer: Buffer) -> impl Future<Output = ()> {
        self.read_each(
            once(source),
            Part::whole(buffer.len()),
            #[inline(always)]
            move |_, payload| self.read_shared(&payload, &buffer),
        )
    }

    /// Records an error if the two lengths of a rank's own block differ, so that the first round propagates it.
    #[inline(always)]
    fn check_local_block(self, source: &Buffer, destination: &Buffer) {
        if source.len() != destination.len() {
            self.link.record_size_mismatch(self.link.rank(), source.len(), destination.len());
        }
    }
}

#[inline(always)]
pub fn bcast<L: SharedLink>(mut rounds: Rounds<'_, L>, buffer: &Buffer, root: usize) -> impl Future<Output = ()> {
    #[inline(always)]
    async move {
        let (rank, relay) = (rounds.link.rank(), rounds.link.tree().relay);
        let source = relay.filter(|&relay| relay != rank).unwrap_or(root);
        let mut piece = Piece { offset: 0, len: rounds.get_whole_piece_len(rounds.call_bytes) };
        while piece.offset < rounds.call_bytes {
            if rank != root {
                rounds.read_into(source, piece.of(buffer)).await;
                // A rank that has passed another size takes the root's number of rounds, so that later calls work.
                if !L::IS_ATTEMPT && piece.offset == 0 && rounds.link.has_failed() {
                    rounds.call_bytes = rounds.find_call_bytes(source).unwrap_or(rounds.call_bytes);
                    piece.len = rounds.get_whole_piece_len(rounds.call_bytes);
                }
            }
            if rank == root || relay == Some(rank) {
                rounds.publish_buffer(piece.of(buffer)).await;
            }
            rounds.end_round(rank != root && rounds.link.size() == 2);
            piece.offset += piece.len;
        }
    }
}

#[inline(always)]
pub fn allgather<L: SharedLink>(
    rounds: Rounds<'_, L>,
    send: Option<&Buffer>,
    receive: &Blocks<'_>,
) -> impl Future<Output = ()> {
    #[inline(always)]
    async move {
        let link = rounds.link;
        let destination = receive.get(link.rank());
        let local_block = if let Some(&send) = send { send } else { destination };
        rounds.check_local_block(&local_block, &destination);
        let max_len = receive.get_max_len();
        for piece in Piece::iter(max_len, rounds.get_whole_piece_len(max_len)) {
            rounds
                .publish(
                    piece.len,
                    #[inline(always)]
                    move |payload| rounds.write_shared(&piece.of(&local_block), &payload),
                )
                .await;
            link.copy(&piece.of(&local_block), &piece.of(&destination));
            rounds
                .read_each(
                    iter_other_ranks(link),
                    Part::whole(piece.len),
                    #[inline(always)]
                    move |source, payload| rounds.read_shared(&payload, &piece.of(&receive.get(source))),
                )
                .await;
            rounds.end_round(true);
        }
    }
}

/// The blocks are regular.
#[inline(always)]
pub fn gather_or_scatter<L: SharedLink>(rounds: Rounds<'_, L>, call: &GatherScatter<'_>) -> impl Future<Output = ()> {
    #[inline(always)]
    async move {
        let (link, &GatherScatter { is_scatter, local_block, root, .. }) = (rounds.link, call);
        let (len, peer_count) = (rounds.call_bytes, link.size() - 1);
        let (local, get_block) = (local_block.unwrap_or_default(), move |rank| call.root_blocks.get(rank));
        match local_block.filter(|_| link.rank() == root) {
            Some(local) if is_scatter => rounds.check_local_block(&get_block(root), &local),
            Some(local) => rounds.check_local_block(&local, &get_block(root)),
            None => {}
        }
        for piece in rounds.iter_pieces(len, if is_scatter { peer_count } else { 1 }) {
            match (link.rank() == root, is_scatter) {
                (false, false) => rounds.publish_buffer(piece.of(&local)).await,
                (false, true) => {
                    rounds
                        .read_each(
                            once(root),
                            Part::own_piece(piece),
                            #[inline(always)]
                            move |_, payload| rounds.read_shared(&payload, &piece.of(&local)),
                        )
                        .await;
                }
                (true, false) => {
                    if let Some(local) = &local_block {
                        link.copy(&piece.of(local), &piece.of(&get_block(root)));
                    }
                    rounds
                        .read_each(
                            iter_other_ranks(link),
                            Part::whole(piece.len),
                            #[inline(always)]
                            move |source, payload| rounds.read_shared(&payload, &piece.of(&get_block(source))),
                        )
                        .await;
                }
                (true, true) => {
                    rounds.publish_pieces(piece, get_block).await;
                    if let Some(local) = &local_block {
                        link.copy(&piece.of(&get_block(root)), &piece.of(local));
                    }
                }
            }
            rounds.end_round(if link.rank() == root { !is_scatter } else { is_scatter && peer_count == 1 });
        }
    }
}

/// The blocks are regular. In place, each piece is published before it is overwritten.
#[inline(always)]
pub fn alltoall<L: SharedLink>(
    rounds: Rounds<'_, L>,
    send: &Blocks<'_>,
    receive: &Blocks<'_>,
) -> impl Future<Output = ()> {
    #[inline(always)]
    async move {
        let (link, len) = (rounds.link, rounds.call_bytes);
        let (peer_count, source, destination) = (link.size() - 1, send.get(link.rank()), receive.get(link.rank()));
        rounds.check_local_block(&source, &destination);
        for piece in rounds.iter_pieces(len, peer_count) {
            rounds
                .publish_pieces(
                    piece,
                    #[inline(always)]
                    move |rank| send.get(rank),
                )
                .await;
            link.copy(&piece.of(&source), &piece.of(&destination));
            rounds
                .read_each(
                    iter_other_ranks(link),
                    Part::own_piece(piece),
                    #[inline(always)]
                    move |source, payload| {
                        rounds.read_shared(&payload, &piece.of(&receive.get(source)));
                    },
                )
                .await;
            rounds.end_round(true);
        }
    }
}
