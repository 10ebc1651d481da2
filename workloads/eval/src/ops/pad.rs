//! `pad`. Negative padding is a view, and only what is added is filled.

use tpusim_ir::{Dims, Padding};

use super::Lowering;
use crate::error::Result;
use crate::plan::Slot;
use crate::tensor::{Layout, Tensor};

impl Lowering<'_> {
    pub(super) fn pad(&mut self, x: Slot, value: Slot, padding: &Padding) -> Slot {
        let own = self.graph[x].dims.clone();
        let spans: Vec<_> = (0..own.len())
            .map(|dim| {
                Span::new(own[dim], padding.low[dim], padding.high[dim], padding.interior[dim])
            })
            .collect();
        let [skipped, kept, dims] =
            [|span: &Span| span.skipped, |span: &Span| span.count, |span: &Span| span.extent]
                .map(|part| spans.iter().map(part).collect::<Dims>());
        if kept.contains(&0) {
            return self.graph.broadcast(value, &dims, &[]);
        }
        let x = self.slice(x, &skipped, &kept, &Dims::from_elem(1, own.len()));
        if kept == dims {
            return x;
        }
        let (ty, filler) = (
            self.graph[x].with_dims(&dims),
            self.graph.reshape(value, &Dims::from_elem(1, own.len())),
        );
        self.graph.batched(&[x, filler], &[ty], Vec::new(), move |call, lanes| {
            Ok(vec![pad(&call.operands[0], &call.operands[1], lanes, &spans)?])
        })[0]
    }
}

/// Where one dimension's elements land in a padded array.
struct Span {
    extent: usize,
    /// Elements that negative padding removes from the front.
    skipped: usize,
    count: usize,
    start: usize,
    step: usize,
}

impl Span {
    fn new(size: usize, low: i64, high: i64, interior: usize) -> Self {
        let (size, low, step) = (size as i128, i128::from(low), interior as i128 + 1);
        let extent =
            (low + i128::from(high) + if size == 0 { 0 } else { (size - 1) * step + 1 }).max(0);
        let skipped = ((-low).max(0) + step - 1) / step;
        let start = low + skipped * step;
        let count = (size - skipped).min((extent - start + step - 1) / step).max(0);
        Self {
            extent: extent as usize,
            skipped: skipped as usize,
            count: count as usize,
            start: start as usize,
            step: step as usize,
        }
    }
}

fn pad(x: &Tensor, value: &Tensor, lanes: usize, spans: &[Span]) -> Result<Tensor> {
    let dims: Vec<_> =
        x.dims()[..lanes].iter().copied().chain(spans.iter().map(|span| span.extent)).collect();
    let mut result = Tensor::new(x.dtype, &dims)?;
    let mut inside = result.layout.clone();
    let mut fill = |window: &Layout| {
        let filler = value.clone().view(|layout| {
            (lanes..dims.len()).for_each(|dim| layout.stretch(dim, window.dims[dim]))
        });
        result.assign(window, &filler);
    };
    let has_holes = spans.iter().any(|span| span.step > 1);
    if has_holes {
        fill(&inside);
    }
    for (dim, span) in (lanes..).zip(spans) {
        let end = span.start + span.count;
        for (start, count) in [(0, span.start), (end, span.extent - end)]
            .into_iter()
            .filter(|edge| !has_holes && edge.1 > 0)
        {
            let mut edge = inside.clone();
            edge.slice(dim, start, count, 1);
            fill(&edge);
        }
        inside.slice(dim, span.start, span.count, span.step);
    }
    result.assign(&inside, x);
    Ok(result)
}
