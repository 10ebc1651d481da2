//! Starts a command's processes, passes on their output and signals, and leaves none behind.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, unbounded};
use rustix::process::{Pid, Signal, getpid, getppid, kill_process, kill_process_group};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::environment::Variables;
use crate::Problems;

/// After one process fails, the others get this long to meet the error and report it, and then as
/// long again to obey SIGTERM.
const GRACE: Duration = Duration::from_secs(5);

/// Inherited, these would change which peers or which backend JAX looks for.
const OVERRIDING: [&str; 2] = ["TPU_PROCESS_ADDRESSES", "JAX_PLATFORM_NAME"];

struct Children {
    running: Vec<Child>,
    /// Several processes each lead a group of their own; a single one shares ours, and the terminal.
    have_own_groups: bool,
    /// Their standard output goes to our standard error.
    owns_stdout: bool,
    forwarders: Vec<JoinHandle<()>>,
}

/// Runs one process for each environment. Returns the status of the first to fail.
pub(super) fn run(
    command: &[OsString],
    environments: &[Variables],
    owns_stdout: bool,
) -> Result<ExitStatus, Problems> {
    let signals = listen().map_err(Problems::new)?;
    let mut children = Children {
        running: Vec::new(),
        have_own_groups: environments.len() > 1,
        owns_stdout,
        forwarders: Vec::new(),
    };
    for variables in environments {
        let cannot_run =
            |error| Problems::new(format!("cannot run `{}`: {error}", command[0].display()));
        children.spawn(command, variables).map_err(cannot_run)?;
    }
    let (mut first_failure, mut deadline) = (None, None);
    let mut escalation = [Signal::TERM].into_iter().chain(std::iter::repeat(Signal::KILL));
    loop {
        if let (None, Some(failure)) = (first_failure, children.reap()) {
            (first_failure, deadline) = (Some(failure), Some(Instant::now() + GRACE));
        }
        if children.running.is_empty() {
            children.forwarders.drain(..).for_each(|thread| drop(thread.join()));
            return Ok(first_failure.unwrap_or_default());
        }
        let received =
            deadline.map_or_else(|| signals.recv().ok(), |it| signals.recv_deadline(it).ok());
        match received {
            // The terminal has already signalled a process that shares our group.
            Some((signal, from_terminal))
                if signal != Signal::CHILD && (children.have_own_groups || !from_terminal) =>
            {
                children.signal(signal)
            }
            Some(_) => {}
            None => {
                escalation.next().into_iter().for_each(|signal| children.signal(signal));
                deadline = Some(Instant::now() + GRACE);
            }
        }
    }
}

/// Each signal, and whether the kernel sent it.
fn listen() -> std::io::Result<Receiver<(Signal, bool)>> {
    let mut signals = SignalsInfo::<WithRawSiginfo>::new([
        SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2,
    ])?;
    let (sender, receiver) = unbounded();
    std::thread::spawn(move || {
        let mut known = signals
            .forever()
            .filter_map(|info| Some((Signal::from_named_raw(info.si_signo)?, info.si_code > 0)));
        known.try_for_each(|signal| sender.send(signal))
    });
    Ok(receiver)
}

impl Children {
    fn spawn(&mut self, command: &[OsString], variables: &Variables) -> std::io::Result<()> {
        let mut process = Command::new(&command[0]);
        process.args(&command[1..]).envs(variables);
        for name in OVERRIDING {
            process.env_remove(name);
        }
        die_with_us(&mut process);
        if self.owns_stdout {
            process.stdout(std::io::stderr());
        }
        if self.have_own_groups {
            process
                .process_group(0)
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped());
        }
        let mut child = process.spawn()?;
        let prefix = format!("[{}] ", self.running.len());
        let stdout: Box<dyn Write + Send> = if self.owns_stdout {
            Box::new(std::io::stderr())
        } else {
            Box::new(std::io::stdout())
        };
        self.forwarders
            .extend(child.stdout.take().map(|from| forward(from, stdout, prefix.clone())));
        self.forwarders
            .extend(child.stderr.take().map(|from| forward(from, std::io::stderr(), prefix)));
        self.running.push(child);
        Ok(())
    }

    /// Forgets the processes that have ended, and returns the status of one that failed.
    fn reap(&mut self) -> Option<ExitStatus> {
        let mut failure = None;
        self.running.retain_mut(|child| {
            let Ok(Some(status)) = child.try_wait() else { return true };
            if self.have_own_groups {
                // What it started goes with it. There is usually nothing, which is an error.
                let _ = kill_process_group(Pid::from_child(child), Signal::KILL);
            }
            failure = failure.or((!status.success()).then_some(status));
            false
        });
        failure
    }

    fn signal(&self, signal: Signal) {
        let kill = if self.have_own_groups { kill_process_group } else { kill_process };
        for child in &self.running {
            // It may have ended since it was last looked at.
            let _ = kill(Pid::from_child(child), signal);
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

/// Has the kernel kill the process if we are killed, which no handler of ours could do.
#[allow(unsafe_code)]
fn die_with_us(process: &mut Command) {
    let us = getpid();
    let after_fork = move || {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() == Some(us) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
    };
    // SAFETY: between fork and exec the closure only makes system calls: no lock, no allocation.
    unsafe { process.pre_exec(after_fork) };
}

/// Copies whole lines, so that those of different processes never mix.
fn forward(
    from: impl Read + Send + 'static,
    mut to: impl Write + Send + 'static,
    prefix: String,
) -> JoinHandle<()> {
    std::thread::spawn(move || {
        let mut lines = BufReader::new(from).split(b'\n').map_while(Result::ok);
        // When our reader goes away, dropping the pipe tells the process so.
        let _ =
            lines.try_for_each(|line| to.write_all(&[prefix.as_bytes(), &line, b"\n"].concat()));
    })
}
