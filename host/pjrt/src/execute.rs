//! Launches.

use tpusim_pjrt_abi::{self as abi, args};
use tpusim_runtime::{Buffer, Code, Error, LaunchOptions, Result};

use crate::boundary::{Call, array, array_mut, deref, give, items, object};
use crate::buffer::give_buffer;
use crate::callbacks::Callbacks;

impl Call for args::Execute {
    fn call(&mut self) -> Result<()> {
        let (loaded, options) = (object(self.executable)?, deref(self.options)?);
        let executable = &loaded.executable;
        if let Ok(device) = object(self.execute_device)
            && !executable.local_devices().eq([device.id])
        {
            let message = "running one device of a program, or on another device, is not supported";
            return Err(Error::new(Code::Unimplemented, message));
        }
        let buffers = |&list: &*const *mut abi::Buffer| -> Result<Vec<&Buffer>> {
            array(list, self.num_args).iter().map(|&handle| Ok(&object(handle)?.buffer)).collect()
        };
        let arguments = match array(self.argument_lists, self.num_devices) {
            [] => vec![Vec::new(); self.num_devices],
            lists => lists.iter().map(buffers).collect::<Result<_>>()?,
        };
        let kept = items(&options.non_donatable_input_indices).iter().map(|&index| index as usize);
        let callbacks = Callbacks::new(options, executable.local_positions());
        let options =
            LaunchOptions { kept: kept.collect(), host: callbacks.map(|it| Box::new(it) as _) };
        let launch = executable.launch(&arguments, options)?;

        for (&list, outputs) in
            array(self.output_lists, self.num_devices).iter().zip(launch.outputs)
        {
            for (slot, output) in array_mut(list, outputs.len()).iter_mut().zip(outputs) {
                *slot = give_buffer(&loaded.client, output);
            }
        }
        array_mut(self.device_complete_events, self.num_devices)
            .fill_with(|| give(launch.done.clone()));
        Ok(())
    }
}
