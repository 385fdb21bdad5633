//! Point-to-point messages. A source or tag of `None` is a wildcard.

use tandem_common_ucx::ProbeMode;
use tandem_pml_ucx::{Pattern, SendMode};

use super::request::TransferKind;
use super::{Region, Session, Transfer, check_rank};
use crate::{Result, Status, make_argument_error};

#[inline]
fn check_tag(tag: i32) -> Result<()> {
    (tag >= 0).ok_or_else(|| make_argument_error(format_args!("`tag` is {tag}; expected 0 or more")))
}

impl Session {
    #[inline(always)]
    fn create_pattern(&self, source: Option<u32>, tag: Option<i32>) -> Result<Pattern> {
        source.map_or(Ok(()), |rank| check_rank(rank, self.rank_count(), "source"))?;
        tag.map_or(Ok(()), check_tag)?;
        Ok(Pattern { source, tag })
    }

    /// # Safety
    /// `data` is readable.
    #[inline(always)]
    pub unsafe fn send(&self, data: Region, destination: u32, tag: i32) -> Result<()> {
        check_rank(destination, self.rank_count(), "destination")?;
        check_tag(tag)?;
        // SAFETY: the caller guarantees that `data` is readable, and `destination` was validated above.
        Ok(unsafe { self.messages.send(&data.buffer()?, destination, tag, SendMode::Standard) }?)
    }

    /// # Safety
    /// `data` is writable.
    #[inline(always)]
    pub unsafe fn receive(&self, data: Region, source: Option<u32>, tag: Option<i32>) -> Result<Status> {
        // SAFETY: the caller guarantees that `data` is writable, and `create_pattern` validates `source`.
        let (status, result) = unsafe { self.messages.receive(&data.buffer()?, self.create_pattern(source, tag)?) };
        result?;
        Ok(Status::from_pml(status))
    }

    /// # Safety
    /// `data` stays readable until [`Self::wait`] returns.
    #[inline(always)]
    pub unsafe fn start_send(&self, data: Region, destination: u32, tag: i32) -> Result<Transfer> {
        check_rank(destination, self.rank_count(), "destination")?;
        check_tag(tag)?;
        let (buffer, transfer) = (data.buffer()?, self.acquire_transfer(TransferKind::Send));
        // SAFETY: the request was just acquired, and the caller keeps `data` readable until completion.
        unsafe {
            if self.messages.send_inline(&buffer, destination, tag) {
                transfer.0.mark_delivered();
            } else {
                self.messages.start_send(
                    transfer.0,
                    &buffer,
                    destination,
                    tag,
                    SendMode::Standard.to_options(true),
                    None,
                );
            }
        }
        Ok(transfer)
    }

    /// # Safety
    /// `data` stays writable until [`Self::wait`] returns.
    #[inline(always)]
    pub unsafe fn start_receive(&self, data: Region, source: Option<u32>, tag: Option<i32>) -> Result<Transfer> {
        let (pattern, buffer) = (self.create_pattern(source, tag)?, data.buffer()?);
        let transfer = self.acquire_transfer(TransferKind::Receive);
        // SAFETY: the request was just acquired, and the caller keeps `data` writable until completion.
        unsafe { self.messages.start_receive(transfer.0, &buffer, pattern, None) };
        Ok(transfer)
    }

    /// Drives progress once, and returns the status of the message that a receive would match now.
    pub fn probe(&self, source: Option<u32>, tag: Option<i32>) -> Result<Option<Status>> {
        let pattern = self.create_pattern(source, tag)?;
        self.common_module.progress();
        Ok(self.messages.probe(pattern, ProbeMode::Single).map(Status::from_pml))
    }
}
