//! One replica's scheduler: continuous batching, chunked prefill and a paged cache.
//!
//! While nothing joins or leaves the batch, its decode iterations are taken in one stride. So the
//! cost of a request does not grow with its tokens.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use tpusim_core::Hardware;

use super::Serving;
use super::cluster::Served;
use super::iterations::{Iterations, Part};
use super::load::Request;

/// The part of the cache that admission leaves for running sequences to grow into.
const HEADROOM: f64 = 0.01;

/// What sequences take of one device's memory, in bytes.
pub(super) struct Cache {
    capacity: f64,
    /// For each token, in the layers that keep them all and in those that keep a window.
    per_token: f64,
    per_window_token: f64,
    window: u32,
    /// A sequence's last page is half empty, on average.
    spare_tokens: f64,
    pub fits: bool,
}

impl Cache {
    pub fn new(serving: &Serving, hardware: &Hardware) -> Self {
        let bytes = |tokens| serving.model.cache_bytes(&serving.engine, tokens);
        let window = serving.model.window;
        let per_token = bytes(window + 2) - bytes(window + 1);
        let usable = hardware.chip().usable_hbm().0 as f64 * serving.hbm_fraction;
        let capacity = usable - serving.model.weight_bytes(&serving.engine);
        let fits = bytes(serving.load.longest() + serving.page_tokens) <= capacity;
        Self {
            capacity: if fits { capacity } else { f64::INFINITY },
            per_token,
            per_window_token: bytes(1) - per_token,
            window: window as u32,
            spare_tokens: serving.page_tokens as f64 / 2.0,
            fits,
        }
    }

    pub fn bytes(&self, sequence: &Sequence) -> f64 {
        let Request { input, output, .. } = sequence.request;
        let windowed = f64::from((input + output).min(self.window));
        self.per_token * (f64::from(sequence.length()) + self.spare_tokens)
            + self.per_window_token * windowed
    }
}

#[derive(Clone, Copy)]
pub(super) struct Sequence {
    pub request: Request,
    /// The output tokens that it had when it last joined a queue or a batch.
    pub made: u32,
    /// Its tokens that are in the cache.
    pub cached: u32,
    /// When it first ran, and when its first token came.
    pub started: Option<f64>,
    pub first_token: f64,
}

impl Sequence {
    fn length(&self) -> u32 {
        self.request.input + self.made
    }
}

/// Iterations that are alike.
#[derive(Clone, Copy)]
pub(super) struct Stride {
    start: f64,
    each: f64,
    count: u64,
    prefill: Part,
}

#[derive(Default)]
pub(super) struct Replica {
    /// It hands each sequence on after the first token.
    pub only_prefills: bool,
    pub waiting: VecDeque<Sequence>,
    prefilling: VecDeque<Sequence>,
    /// The iteration after which each running sequence is done, when it joined, and its slot.
    running: BinaryHeap<Reverse<(u64, u64, usize)>>,
    slots: Vec<Sequence>,
    free_slots: Vec<usize>,
    iteration: u64,
    joined: u64,
    /// Over the running sequences.
    context_tokens: u64,
    used_bytes: f64,
    /// What the running sequences have yet to make.
    tokens_to_come: u64,
    stride: Option<Stride>,
}

impl Stride {
    pub fn end(&self) -> f64 {
        self.start + self.each * self.count as f64
    }
}

impl Replica {
    pub fn stride(&self) -> Option<&Stride> {
        self.stride.as_ref()
    }

    /// Ends the stride with the iteration under way, if a sequence that has just come could join.
    pub fn interrupt(&mut self, now: f64, max_batch: usize) {
        if let Some(stride) = self.stride.as_mut().filter(|_| self.running.len() < max_batch) {
            stride.count =
                (((now - stride.start) / stride.each).ceil() as u64).clamp(1, stride.count);
        }
    }

    /// Chooses the next stride, if there is work.
    pub fn begin(
        &mut self,
        now: f64,
        serving: &Serving,
        cache: &Cache,
        times: &mut Iterations,
        served: &mut Served,
    ) {
        while self.room_for_iterations(cache) < 1.0
            && self.running.len() + self.prefilling.len() > 1
        {
            self.preempt(cache);
            served.preemptions += 1;
        }
        let prefill = self.admit(now, serving, cache);
        let batch = self.running.len();
        let count = match self.running.peek() {
            _ if prefill.tokens > 0 => 1,
            Some(Reverse((last, ..))) => {
                // Times are linear only between the points of their grid.
                let doubling = (self.context_tokens / batch as u64).max(1);
                (last - self.iteration)
                    .min(self.room_for_iterations(cache).max(1.0) as u64)
                    .min(doubling)
            }
            None => return,
        };
        let context = self.context_tokens as f64 / batch.max(1) as f64 + (count - 1) as f64 / 2.0;
        let each = times.seconds(prefill, Part { tokens: batch, context });
        self.stride = Some(Stride { start: now, each, count, prefill });
    }

    /// Ends the stride, and gives `left` the sequences that are done here.
    pub fn end(
        &mut self,
        serving: &Serving,
        cache: &Cache,
        served: &mut Served,
        left: &mut Vec<Sequence>,
    ) {
        let stride = self.stride.take().expect("a stride is under way");
        let batch = self.running.len() as u64;
        served.decode.add(
            stride.count,
            Part {
                tokens: batch as usize,
                context: self.context_tokens as f64 / batch.max(1) as f64,
            },
        );
        served.prefill.add(1, stride.prefill);
        self.iteration += stride.count;
        self.context_tokens += batch * stride.count;
        self.tokens_to_come -= batch * stride.count;
        self.used_bytes += (batch * stride.count) as f64 * cache.per_token;
        served.peak_cache_bytes = served.peak_cache_bytes.max(self.used_bytes);
        while let Some(&Reverse(entry)) = self.running.peek().filter(|it| it.0.0 <= self.iteration)
        {
            self.running.pop();
            left.push(self.release(entry, cache));
        }
        let mut budget = stride.prefill.tokens.min(serving.prefill_chunk) as u32;
        while let Some(sequence) = self.prefilling.front_mut().filter(|_| budget > 0) {
            let taken = budget.min(sequence.length() - sequence.cached);
            (sequence.cached, budget) = (sequence.cached + taken, budget - taken);
            if let Some(mut sequence) = self.prefilling.pop_front_if(|it| it.cached == it.length())
            {
                if sequence.made == 0 {
                    sequence.first_token = stride.end();
                }
                (sequence.made, sequence.cached) = (sequence.made + 1, sequence.cached + 1);
                self.used_bytes += cache.per_token;
                if self.only_prefills || sequence.made == sequence.request.output {
                    self.used_bytes -= cache.bytes(&sequence);
                    left.push(sequence);
                } else {
                    self.join(sequence);
                }
            }
        }
    }

    fn room_for_iterations(&self, cache: &Cache) -> f64 {
        let growth = self.running.len() as f64 * cache.per_token;
        if growth > 0.0 { (cache.capacity - self.used_bytes) / growth } else { f64::INFINITY }
    }

    /// Takes sequences from the queue in order, and returns the prompt tokens for this iteration.
    fn admit(&mut self, now: f64, serving: &Serving, cache: &Cache) -> Part {
        let pending = |sequence: &Sequence| (sequence.length() - sequence.cached) as usize;
        let mut tokens: usize = self.prefilling.iter().map(pending).sum();
        let grows = if self.only_prefills { 0.0 } else { serving.reserve * cache.per_token };
        while let Some(&next) = self.waiting.front() {
            let to_come = self
                .prefilling
                .iter()
                .chain([&next])
                .map(|it| u64::from(it.request.output - it.made));
            let reserved = grows * (self.tokens_to_come + to_come.sum::<u64>()) as f64;
            let (active, bytes) = (self.running.len() + self.prefilling.len(), cache.bytes(&next));
            let has_room = active == 0
                || self.used_bytes + reserved + bytes <= cache.capacity * (1.0 - HEADROOM);
            if active >= serving.max_batch || tokens >= serving.prefill_chunk || !has_room {
                break;
            }
            self.waiting.pop_front();
            self.used_bytes += bytes;
            tokens += pending(&next);
            let next = Sequence { started: next.started.or(Some(now)), ..next };
            if pending(&next) > 0 { self.prefilling.push_back(next) } else { self.join(next) }
        }
        let (mut part, mut attended) = (Part::default(), 0.0);
        for sequence in &self.prefilling {
            let taken = pending(sequence).min(serving.prefill_chunk - part.tokens);
            attended += taken as f64 * (f64::from(sequence.cached) + taken as f64 / 2.0);
            part.tokens += taken;
        }
        Part { context: attended / part.tokens.max(1) as f64, ..part }
    }

    fn join(&mut self, sequence: Sequence) {
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(sequence);
            self.slots.len() - 1
        });
        self.slots[slot] = sequence;
        self.joined += 1;
        self.context_tokens += u64::from(sequence.length());
        let last = self.iteration + u64::from(sequence.request.output - sequence.made);
        self.tokens_to_come += last - self.iteration;
        self.running.push(Reverse((last, self.joined, slot)));
    }

    fn release(&mut self, (last, _, slot): (u64, u64, usize), cache: &Cache) -> Sequence {
        let mut sequence = self.slots[slot];
        sequence.made = sequence.request.output - (last - self.iteration) as u32;
        self.free_slots.push(slot);
        self.tokens_to_come -= last - self.iteration;
        self.context_tokens -= u64::from(sequence.length());
        self.used_bytes -= cache.bytes(&sequence);
        sequence
    }

    /// The newest sequence gives up its cache, and is prefilled again later.
    fn preempt(&mut self, cache: &Cache) {
        let sequence = if let Some(sequence) = self.prefilling.pop_back() {
            self.used_bytes -= cache.bytes(&sequence);
            sequence
        } else {
            let newest =
                self.running.iter().map(|it| it.0).max_by_key(|it| it.1).expect("some run");
            self.running.retain(|it| it.0 != newest);
            self.release(newest, cache)
        };
        self.waiting.push_front(Sequence { cached: 0, ..sequence });
    }
}
