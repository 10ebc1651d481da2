//! Work on all cores, each with machines of its own.

use crossbeam::channel::unbounded;

use crate::Machines;

/// One set of machines a core, which lasts from one batch of work to the next.
pub(crate) struct Workers(Vec<Machines>);

impl Workers {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self((0..cores).map(|_| Machines::default()).collect())
    }

    /// The results are in the order of `items`.
    pub fn map<T: Sync, R: Send>(
        &mut self,
        items: &[T],
        work: impl Fn(&mut Machines, &T) -> R + Sync,
    ) -> Vec<R> {
        let mut results: Vec<Option<R>> = items.iter().map(|_| None).collect();
        let (send, queue) = unbounded();
        items.iter().zip(&mut results).for_each(|task| send.send(task).expect("the queue is open"));
        drop(send);
        std::thread::scope(|scope| {
            for machines in self.0.iter_mut().take(items.len()) {
                scope.spawn(|| {
                    queue.iter().for_each(|(item, result)| *result = Some(work(machines, item)))
                });
            }
        });
        drop(queue);
        results.into_iter().flatten().collect()
    }
}
