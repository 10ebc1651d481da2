//! The client and the hosts, through their public interfaces.

mod assignment;
mod client;
mod configure;
mod replicate;
