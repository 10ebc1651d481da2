//! Stands in for a tile of the result that is not whole or not contiguous.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::Update;
use super::pack::Run;
use super::tile::Tiles;

pub(super) struct Spare {
    words: MaybeUninit<[[u64; 16]; 12]>,
    size: usize,
    width: usize,
    stride: isize,
}

impl Spare {
    const ROWS: [isize; 12] = [0, 128, 256, 384, 512, 640, 768, 896, 1024, 1152, 1280, 1408];

    /// `stride` is that of the result's columns.
    #[inline]
    pub(super) fn new(Tiles { size, width, .. }: Tiles, stride: isize) -> Self {
        Self { words: MaybeUninit::uninit(), size, width, stride }
    }

    /// Lets `kernel` update this tile, given its start and its rows' offsets, in place of these rows
    /// and pieces of the result.
    ///
    /// # Safety
    /// The rows and pieces must be the task's own, and lie within one tile.
    #[inline]
    pub(super) unsafe fn update(
        &mut self,
        result: *mut u8,
        rows: &[isize],
        pieces: &[Run],
        update: Update,
        kernel: impl FnOnce(*mut u8, *const isize),
    ) {
        if update != Update::Set {
            self.words = MaybeUninit::zeroed();
            // SAFETY: the caller's promise.
            unsafe { self.exchange::<false>(result, rows, pieces) };
        }
        kernel(self.words.as_mut_ptr().cast(), Self::ROWS.as_ptr());
        // SAFETY: the caller's promise.
        unsafe { self.exchange::<true>(result, rows, pieces) };
    }

    /// Copies the tile's elements to the result, or from it.
    ///
    /// # Safety
    /// That of [`Self::update`].
    unsafe fn exchange<const STORE: bool>(
        &mut self,
        result: *mut u8,
        rows: &[isize],
        pieces: &[Run],
    ) {
        unsafe fn each<T, const STORE: bool>(
            spare: *mut T,
            result: *mut T,
            stride: isize,
            len: usize,
        ) {
            for index in 0..len {
                // SAFETY: the piece lies inside both.
                unsafe {
                    let (spare, result) =
                        (spare.add(index), result.offset(index as isize * stride));
                    if STORE { result.write(spare.read()) } else { spare.write(result.read()) }
                }
            }
        }
        for (&row, spare_row) in rows.iter().zip(Self::ROWS) {
            for piece in pieces {
                // SAFETY: the caller's rows and pieces are valid, and a tile fits `words`.
                unsafe {
                    let spare = self
                        .words
                        .as_mut_ptr()
                        .cast::<u8>()
                        .offset(spare_row)
                        .add((piece.start & (self.width - 1)) * self.size);
                    let result = result.offset(row + piece.offset * self.size as isize);
                    match self.size {
                        4 => {
                            each::<u32, STORE>(spare.cast(), result.cast(), self.stride, piece.len)
                        }
                        _ => {
                            each::<u64, STORE>(spare.cast(), result.cast(), self.stride, piece.len)
                        }
                    }
                }
            }
        }
    }
}
