//! A mixture of experts, dropless or with a capacity.

use super::Writer;
use crate::coarse::{COMBINE, DISPATCH, SLOTS, TOP_K};
use crate::tape::{Side, Tensor};

impl Writer<'_> {
    pub(super) fn experts(&mut self, x: Tensor) -> Tensor {
        let (pass, model) = (self.pass, self.pass.model);
        let routed = (pass.length * model.experts_per_token) as f64 / pass.experts_used as f64;
        // A capacity bounds the busiest expert; without one, everybody waits for it.
        let slots = routed * pass.capacity_factor.unwrap_or(pass.load_imbalance);
        self.tape.set_size('x', pass.experts_used);
        self.tape.set_size('c', slots.ceil() as usize);
        self.tape.set_size('f', model.expert_width());

        let router = self.weight("router", "ex");
        let logits = self.tape.einsum("router", [x, router], "bsx");
        let choices = self.tape.map(&TOP_K, &[logits]);
        let result = if pass.capacity_factor.is_some() {
            let slots = self.tape.coarse(&SLOTS, &[choices], "bsxc");
            // Only the weights of the way back have a gradient.
            let mask = self.tape.coarse(&SLOTS, &[choices], "bsxc");
            self.tape.nodes[mask.0].has_gradient = false;
            let sorted = self.tape.einsum("dispatch", [mask, x], "xbce");
            let fed = self.visit_experts(sorted);
            self.tape.einsum("combine", [slots, fed], "bse")
        } else {
            let sorted = self.tape.coarse(&DISPATCH, &[x, choices], "xbce");
            let fed = self.visit_experts(sorted);
            self.tape.coarse(&COMBINE, &[fed, choices], "bse")
        };
        if model.shared_experts == 0 {
            return result;
        }
        let shared = self.mlp(x, model.shared_experts * model.expert_width());
        self.tape.add(result, shared)
    }

    /// Where experts are spread over devices, the two changes of side are all-to-alls.
    fn visit_experts(&mut self, sorted: Tensor) -> Tensor {
        let arrived = self.tape.convert(sorted, self.pass.dtype, Side::Expert);
        let fed = self.feed_forward(arrived, ["xef", "xbcf", "xfe"]);
        self.tape.convert(fed, self.pass.dtype, Side::Token)
    }
}
