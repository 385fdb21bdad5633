//! Neighborhood collectives.

use super::Batch;
use crate::arguments::Neighbor;
use crate::link::Link;

pub async fn exchange<L: Link>(link: L, Neighbor { neighbors, send, receive }: &Neighbor<'_>) {
    let mut batch = Batch::new(link, neighbors.sources.len() + neighbors.destinations.len());
    // A runtime may skip a call with regular blocks on a rank whose blocks are empty, so those are not transferred.
    let regular = send.is_regular() && receive.is_regular();
    link.coalesce_sends(|| {
        for (index, to) in neighbors.destinations.iter().enumerate() {
            if let Some(to) = to.filter(|_| !regular || !send.get(index).is_empty()) {
                batch.push(link.send(to, &send.get(index)));
            }
        }
    });
    // In a periodic dimension of size 1 or 2, both neighbors are the same rank. Its first message is for its lower
    // neighbor, and so belongs in this rank's block for the upper neighbor. The receives of each pair are therefore
    // swapped.
    for index in (0..neighbors.sources.len()).map(|index| index ^ usize::from(neighbors.cartesian)) {
        if let Some(from) = neighbors.sources[index].filter(|_| !regular || !receive.get(index).is_empty()) {
            batch.push(link.receive(from, &receive.get(index)));
        }
    }
    batch.wait_all().await;
}
