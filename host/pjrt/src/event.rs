//! PJRT's events.

use tpusim_pjrt_abi as abi;
use tpusim_runtime::Event;

use crate::boundary::{Handle, Shared, calls, destroy, give, object};
use crate::error::{from_code, into_raw};

impl Handle for abi::Event {
    type Object = Event;
}

calls! {
    EventCreate(args) { args.event = give(Event::pending()) }
    EventSet(args) { object(args.event)?.complete(from_code(args.error_code, &args.error_message)) }
    EventDestroy(args) { destroy(args.event) }
    EventIsReady(args) { args.is_ready = object(args.event)?.is_ready() }
    EventError(args) { object(args.event)?.wait()? }
    EventAwait(args) { object(args.event)?.wait()? }
    EventOnReady(args) {
        let waiter = Shared((args.callback, args.user_arg));
        object(args.event)?.on_ready(move |outcome| {
            if let (Some(callback), user_arg) = waiter.into_inner() {
                // SAFETY: PJRT has the callback called once, on any thread; it takes the error.
                unsafe { callback(into_raw(outcome), user_arg) }
            }
        })
    }
}
