//! The one allocator behind every tensor.
//!
//! Touching a fresh page costs more than most kernels spend on it, so freed blocks wait in a pool
//! for the next array of their size class. The pool also counts what is in use, and refuses an
//! array before the operating system would kill the process for it.

use std::collections::VecDeque;
use std::sync::LazyLock;

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::error::{Error, Result};

/// Below this many bytes the system allocator recycles well enough.
const POOLED: usize = 8 << 10;
const CACHE_LINE: usize = 64;

/// Bytes aligned for any element type. What a new buffer holds is arbitrary.
pub(crate) struct Buffer {
    words: SmallVec<[u128; 1]>,
    start: usize,
    len: usize,
}

impl Buffer {
    pub(crate) fn new(len: usize) -> Result<Self> {
        if len < POOLED {
            return Ok(Self { words: smallvec::smallvec![0; len.div_ceil(16)], start: 0, len });
        }
        require_memory(len as u128)?;
        let words = take(size_class(len + CACHE_LINE) / 16)?;
        let start = words.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        Ok(Self { words: SmallVec::from_vec(words), start, len })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[self.start..][..self.len]
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[self.start..][..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.len >= POOLED {
            give_back(std::mem::take(&mut self.words).into_vec());
        }
    }
}

/// Refuses `bytes` of arrays if the host could not hold them even with nothing else in memory.
pub(crate) fn require_memory(bytes: u128) -> Result<()> {
    if bytes > *LIMIT as u128 { Err(Error::host_memory(bytes, *LIMIT)) } else { Ok(()) }
}

/// Nine tenths of the host's memory, or of its container's: the rest is for Python and the system.
static LIMIT: LazyLock<usize> = LazyLock::new(|| {
    let containers = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits = containers
        .iter()
        .filter_map(|path| std::fs::read_to_string(path).ok()?.trim().parse().ok());
    limits.fold(system::physical_memory(), usize::min) / 10 * 9
});

/// Rounds up to one of four sizes per doubling.
fn size_class(bytes: usize) -> usize {
    bytes.next_multiple_of(1 << (bytes.ilog2() - 2))
}

struct Pool {
    /// Oldest first.
    idle: VecDeque<Vec<u128>>,
    idle_bytes: usize,
    used_bytes: usize,
    peak_bytes: usize,
}

static POOL: Mutex<Pool> =
    Mutex::new(Pool { idle: VecDeque::new(), idle_bytes: 0, used_bytes: 0, peak_bytes: 0 });

impl Pool {
    /// Bounds the search for a block.
    const MOST_IDLE_BLOCKS: usize = 2048;

    fn release_down_to(&mut self, idle_bytes: usize) {
        while self.idle_bytes > idle_bytes || self.idle.len() > Self::MOST_IDLE_BLOCKS {
            self.idle_bytes -= self.idle.pop_front().map_or(0, |block| block.len() * 16);
        }
    }
}

fn take(words: usize) -> Result<Vec<u128>> {
    let bytes = words * 16;
    let mut pool = POOL.lock();
    let used = pool.used_bytes + bytes;
    require_memory(used as u128)?;
    pool.peak_bytes = pool.peak_bytes.max(used);
    // The newest block is the likeliest to be in a cache.
    let newest = pool.idle.iter().rposition(|block| block.len() == words);
    let block = if let Some(block) = newest.and_then(|index| pool.idle.remove(index)) {
        pool.idle_bytes -= bytes;
        block
    } else {
        let footprint = (pool.peak_bytes / 2 * 3 + (64 << 20)).min(*LIMIT);
        pool.release_down_to(footprint.saturating_sub(used));
        if let Some(free) = (bytes >= 64 << 20)
            .then(system::free_memory)
            .flatten()
            .filter(|&free| free < bytes + pool.idle_bytes)
        {
            // Other processes have taken what the limit counted on.
            let available = free + pool.idle_bytes;
            pool.release_down_to(0);
            if available < bytes {
                return Err(Error::host_memory(used as u128, pool.used_bytes + available));
            }
        }
        let fresh = bytemuck::allocation::try_zeroed_vec(words);
        let mut fresh = fresh.map_err(|()| Error::host_memory(used as u128, pool.used_bytes))?;
        system::prefer_huge_pages(&mut fresh);
        fresh
    };
    pool.used_bytes = used;
    Ok(block)
}

fn give_back(block: Vec<u128>) {
    let mut pool = POOL.lock();
    pool.used_bytes -= block.len() * 16;
    pool.idle_bytes += block.len() * 16;
    pool.idle.push_back(block);
    pool.release_down_to(*LIMIT / 8);
}

#[allow(unsafe_code)]
mod system {
    pub(super) fn physical_memory() -> usize {
        // SAFETY: `sysconf` only reads.
        let (pages, size) =
            unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
        (pages as usize).saturating_mul(size as usize)
    }

    /// What Linux could give without swapping.
    pub(super) fn free_memory() -> Option<usize> {
        let text = std::fs::read_to_string("/proc/meminfo").ok()?;
        let kibibytes = text.split_once("MemAvailable:")?.1.split_whitespace().next()?;
        Some(kibibytes.parse::<usize>().ok()? << 10)
    }

    /// One fault per 2 MiB instead of one per 4 KiB, where the kernel allows it.
    #[cfg(target_os = "linux")]
    pub(super) fn prefer_huge_pages(block: &mut [u128]) {
        const HUGE_PAGE: usize = 2 << 20;
        let skipped = block.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        let len = size_of_val(block).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
        if len > 0 {
            // SAFETY: the range lies inside `block`, and this advice leaves its contents alone.
            unsafe {
                libc::madvise(block.as_mut_ptr().byte_add(skipped).cast(), len, libc::MADV_HUGEPAGE)
            };
        }
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn prefer_huge_pages(_block: &mut [u128]) {}
}
