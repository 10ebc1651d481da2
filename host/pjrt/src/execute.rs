//! Launches.

use tpusim_pjrt_abi::{self as abi, args};
use tpusim_runtime::{Buffer, Code, Error, LaunchOptions, Result};

use crate::boundary::{array, array_mut, calls, deref, give, items, object};
use crate::buffer::give_buffer;
use crate::callbacks::Callbacks;

calls! {
    Execute(args) { execute(args)? }

    // A context carries data for foreign functions, of which there are none.
    ExecuteContextCreate(args) { args.context = std::ptr::dangling_mut() }
    ExecuteContextDestroy(_) {}
}

fn execute(args: &mut args::Execute) -> Result<()> {
    let (loaded, options) = (object(args.executable)?, deref(args.options)?);
    let executable = &loaded.executable;
    if let Ok(device) = object(args.execute_device)
        && !executable.local_devices().eq([device.id])
    {
        let message = "running one device of a program, or on another device, is not supported";
        return Err(Error::new(Code::Unimplemented, message));
    }
    let buffers = |&list: &*const *mut abi::Buffer| -> Result<Vec<&Buffer>> {
        array(list, args.num_args).iter().map(|&handle| Ok(&object(handle)?.buffer)).collect()
    };
    let arguments = match array(args.argument_lists, args.num_devices) {
        [] => vec![Vec::new(); args.num_devices],
        lists => lists.iter().map(buffers).collect::<Result<_>>()?,
    };
    let kept = items(&options.non_donatable_input_indices).iter().map(|&index| index as usize);
    let callbacks = Callbacks::new(options, executable.local_positions());
    let options =
        LaunchOptions { kept: kept.collect(), host: callbacks.map(|it| Box::new(it) as _) };
    let launch = executable.launch(&arguments, options)?;

    for (&list, outputs) in array(args.output_lists, args.num_devices).iter().zip(launch.outputs) {
        for (slot, output) in array_mut(list, outputs.len()).iter_mut().zip(outputs) {
            *slot = give_buffer(&loaded.client, output);
        }
    }
    array_mut(args.device_complete_events, args.num_devices)
        .fill_with(|| give(launch.done.clone()));
    Ok(())
}
