//! wgpu devices, opened and closed one at a time, and kept for as long as they can serve.
//!
//! Opening one is slow, and a driver may deadlock when threads open and close several at once.

use super::{Fault, adapter};
use crate::backend::waiting::{IS_BROWSER, block};
use crate::sync::lock;
use crate::{Error, Result};
use std::sync::{Arc, Mutex, OnceLock};
use wgpu::{Adapter, Features, Limits};

type Request = (Adapter, Features, Limits);

/// Each connection, with the request that it answers if others may share it.
static OPEN: Mutex<Vec<(Option<Request>, Connection)>> = Mutex::new(Vec::new());

#[derive(Clone, Debug)]
pub(crate) struct Connection {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// Why the device can no longer be trusted.
    pub failure: Arc<OnceLock<String>>,
    /// Whether Gradloom opened it, and not an application.
    pub is_own: bool,
}

impl Connection {
    pub async fn to(
        adapter: &Adapter,
        limits: crate::Limits,
        fault: Option<Fault>,
    ) -> Result<Connection> {
        let (features, limits) = adapter::request(adapter, limits);
        match IS_BROWSER {
            true => Connection::open(adapter, features, limits).await,
            false => Connection::get(
                adapter,
                features,
                limits,
                !matches!(fault, Some(Fault::Loss(_) | Fault::Kill(_))),
            ),
        }
    }

    /// An application's device. Its callbacks for errors and for loss stay the application's.
    #[cfg(feature = "wgpu-31")]
    pub fn borrowed(device: &wgpu::Device, queue: &wgpu::Queue) -> Connection {
        Connection {
            device: device.clone(),
            queue: queue.clone(),
            failure: Arc::default(),
            is_own: false,
        }
    }

    /// A connection with these features and limits: one that is open and sound, if it may be
    /// shared, or a new one.
    fn get(
        adapter: &Adapter,
        features: Features,
        limits: Limits,
        is_shared: bool,
    ) -> Result<Connection> {
        let key = is_shared.then(|| (adapter.clone(), features, limits.clone()));
        let mut open = lock(&OPEN);
        let fits = |(known, connection): &&(_, Connection)| {
            *known == key && connection.failure.get().is_none()
        };
        if let Some((_, connection)) = open.iter().find(fits).filter(|_| is_shared) {
            return Ok(connection.clone());
        }
        // NVIDIA's driver crashes as it opens a device if dozens are open already.
        open.retain(|(key, own)| own.is_in_use() || (key.is_some() && own.failure.get().is_none()));
        let connection = block(Connection::open(adapter, features, limits))?;
        open.push((key, connection.clone()));
        Ok(connection)
    }

    /// Whether anything but [`OPEN`] has it.
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.failure) > 1
    }

    async fn open(
        adapter: &Adapter,
        required_features: Features,
        required_limits: Limits,
    ) -> Result<Connection> {
        let descriptor = wgpu::DeviceDescriptor {
            required_features,
            required_limits,
            // SAFETY: cooperative matrices are the only experimental feature asked for. Shaders use
            // only a shape that the adapter lists, in uniform control flow, on workgroup memory
            // that is sized for it.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            // A program allocates once, so large blocks would only leave memory unused.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = request(adapter, &descriptor).await.map_err(|error| {
            Error::Device(format!(
                "cannot open {}: {error}",
                adapter::describe(&adapter.get_info())
            ))
        })?;
        let failure = Arc::new(OnceLock::new());
        let watched = Arc::downgrade(&failure);
        let on_loss = move |cause: &str| {
            if let Some(failure) = watched.upgrade() {
                OnceLock::get_or_init(&failure, || lost(cause));
            }
        };
        let on_error = on_loss.clone();
        device.set_device_lost_callback(move |reason, message| match message.is_empty() {
            true => on_loss(&format!("{reason:?}").to_lowercase()),
            false => on_loss(&message),
        });
        device.on_uncaptured_error(Arc::new(move |error| on_error(&error.to_string())));
        Ok(Connection { device, queue, failure, is_own: true })
    }
}

async fn request(
    adapter: &Adapter,
    descriptor: &wgpu::DeviceDescriptor<'_>,
) -> Result<(wgpu::Device, wgpu::Queue), wgpu::RequestDeviceError> {
    #[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
    if let Some(opened) = super::compute_queue::open(adapter, descriptor) {
        return Ok(opened);
    }
    adapter.request_device(descriptor).await
}

pub(super) fn lost(cause: &str) -> String {
    format!("the GPU was lost: {cause}")
}
