//! The clients that are alive in this process, and the JSON call through which Python reaches them.

use std::sync::OnceLock;

use parking_lot::Mutex;
use tpusim_runtime::{Client, ClientOptions, Error, Result, control};

use crate::boundary::array;

/// With the process that made each, since a forked child inherits this list but not the threads.
static CLIENTS: Mutex<Vec<(u32, Client)>> = Mutex::new(Vec::new());

/// Why libtpu, which was asked for, cannot be used. Nothing is emulated in its place.
static REFUSAL: OnceLock<Error> = OnceLock::new();

pub fn refuse_clients(error: Error) {
    REFUSAL.get_or_init(|| error);
}

pub fn create_client() -> Result<Client> {
    REFUSAL.get().map_or(Ok(()), |error| Err(error.clone()))?;
    let client = Client::new(ClientOptions::from_environment()?)?;
    CLIENTS.lock().push((std::process::id(), client.clone()));
    Ok(client)
}

pub fn newest_client() -> Option<Client> {
    CLIENTS.lock().last().map(|(_, client)| client.clone())
}

pub fn finish_at_exit() {
    // SAFETY: the function is valid for as long as this library is loaded.
    unsafe { libc::atexit(close_all) };
}

pub fn close_client(client: &Client) {
    let known = CLIENTS.lock().extract_if(.., |(_, known)| known.is_same(client)).collect();
    close(known);
}

/// Python need not destroy a client before it exits, but the launcher needs its last report.
extern "C" fn close_all() {
    let all = std::mem::take(&mut *CLIENTS.lock());
    // Nobody is left to hear of a failure.
    let _ = Error::catch(|| {
        close(all);
        crate::passthrough::finish();
        Ok(())
    });
}

fn close(clients: Vec<(u32, Client)>) {
    for (process, client) in clients {
        if process == std::process::id() { client.close() } else { std::mem::forget(client) }
    }
}

/// Answers a JSON request about the newest client by calling `reply` with JSON, once.
///
/// # Safety
/// `request` points to `length` bytes, and `reply` keeps no pointer that it is given.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tpusim_call(
    request: *const u8,
    length: usize,
    reply: unsafe extern "C" fn(*const u8, usize),
) {
    let response = control::respond(newest_client().as_ref(), array(request, length));
    // SAFETY: as the caller promised.
    unsafe { reply(response.as_ptr(), response.len()) }
}
