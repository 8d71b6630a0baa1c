//! Tensors: immutable values, on the host or on a device.

mod seeded;
mod source;

#[cfg(feature = "suite")]
pub(crate) use seeded::split_mix;
use source::Source;

use crate::backend::arrays::{pieces_of, written};
use crate::backend::gpu::Runs;
use crate::backend::gpu::{Buffer, Gpu, Resident, Status};
use crate::backend::waiting::block;
use crate::{DType, Error, Result};
use gradloom_ir::{Array, Scalar, Type};
use half::{bf16, f16};
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// A Rust type that is the element of a [`DType`].
pub trait Element: sealed::Sealed + Copy {
    /// The dtype that it stands for.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: bytemuck::NoUninit + bytemuck::CheckedBitPattern {}
}

macro_rules! elements {
    ($($rust:ty: $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32: F32, f16: F16, bf16: BF16, f64: F64, i32: I32, i64: I64, u32: U32, i8: I8, u8: U8, bool: Bool);

/// A dense row-major tensor. It never changes, and clones share its memory.
///
/// A tensor that a GPU computed stays there until it is read.
#[derive(Clone)]
pub struct Tensor(Arc<Copies>);

/// A value in one or more places.
struct Copies {
    ty: Type,
    host: OnceLock<Array>,
    device: Option<Resident>,
    source: Option<Source>,
    /// The runs that it comes from, if they were not known to have passed their assertions when it
    /// was made.
    statuses: Vec<Status>,
}

impl Copies {
    /// A value that is nowhere yet.
    fn new(ty: Type) -> Copies {
        Copies { ty, host: OnceLock::new(), device: None, source: None, statuses: Vec::new() }
    }
}

impl Tensor {
    /// A tensor of `shape` with a copy of `values`.
    pub fn new<T: Element>(values: &[T], shape: impl AsRef<[usize]>) -> Result<Tensor> {
        let ty = checked(T::DTYPE, shape.as_ref())?;
        if values.len() != ty.elements() {
            return Err(Error::Input(format!(
                "{ty} has {} elements, but {} were given",
                ty.elements(),
                values.len()
            )));
        }
        Tensor::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values))
    }

    /// A tensor with no axes.
    pub fn scalar<T: Element>(value: T) -> Tensor {
        Tensor::host(Array::build(Type::new(T::DTYPE, &[]), |bytes| {
            bytes.copy_from_slice(bytemuck::bytes_of(&value))
        }))
    }

    /// A tensor with `value`, cast to `dtype`, everywhere.
    pub fn full(dtype: DType, shape: impl AsRef<[usize]>, value: f64) -> Result<Tensor> {
        let element = Array::fill(Scalar::float(dtype, value), &[]);
        Tensor::written(dtype, shape.as_ref(), |bytes| {
            // Zeros that are never written take no memory.
            if element.view::<u8>().iter().any(|&byte| byte != 0) {
                bytes
                    .chunks_exact_mut(dtype.size())
                    .for_each(|slot| slot.copy_from_slice(element.view()));
            }
        })
    }

    /// A tensor with a copy of little-endian `bytes`, which need no alignment.
    pub fn from_bytes(dtype: DType, shape: impl AsRef<[usize]>, bytes: &[u8]) -> Result<Tensor> {
        let ty = checked(dtype, shape.as_ref())?;
        if bytes.len() != ty.bytes() {
            return Err(Error::Input(format!(
                "{ty} takes {} bytes, but there are {}",
                ty.bytes(),
                bytes.len()
            )));
        }
        Tensor::written(dtype, &ty.shape, |own| own.copy_from_slice(bytes))
    }

    /// The elements' type.
    pub fn dtype(&self) -> DType {
        self.ty().dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.ty().shape
    }

    /// The elements in row-major order. `T` must be the tensor's own dtype.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if T::DTYPE != self.dtype() {
            return Err(Error::Input(format!(
                "{} cannot be read as {}; cast it first",
                self.ty(),
                T::DTYPE
            )));
        }
        Ok(self
            .array()?
            .view::<u8>()
            .chunks_exact(size_of::<T>())
            .map(bytemuck::checked::pod_read_unaligned)
            .collect())
    }

    /// The only element. `T` must be the tensor's own dtype.
    pub fn to_scalar<T: Element>(&self) -> Result<T> {
        if self.ty().elements() != 1 {
            return Err(Error::Input(format!("{} is not a single number", self.ty())));
        }
        Ok(self.to_vec()?[0])
    }

    /// The elements as little-endian bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(self.array()?.view().to_vec())
    }

    /// The tensor in another dtype, converted on the host as the `cast` op does.
    pub fn cast(&self, dtype: DType) -> Result<Tensor> {
        match self.0.source.clone() {
            _ if dtype == self.dtype() => Ok(self.clone()),
            Some(source) => Tensor::sourced(dtype, self.shape(), source.cast(dtype)),
            None => source::cast(&self.array()?, dtype).map(Tensor::host),
        }
    }

    /// Waits for the tensor and brings it to the host, after which reading it does not wait.
    pub fn download(&self) -> Result<&Tensor> {
        block(self.download_async())
    }

    /// [`Tensor::download`] without blocking.
    pub async fn download_async(&self) -> Result<&Tensor> {
        Tensor::download_all(&[self]).await.map(|()| self)
    }

    /// A tensor that takes no memory until it is used. One that only a GPU uses takes none on the
    /// host.
    pub(crate) fn deferred(
        dtype: DType,
        shape: &[usize],
        source: impl Fn() -> Result<Array> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        Tensor::sourced(dtype, shape, Source::Whole(Arc::new(source)))
    }

    /// The same from a source of any range of its elements, so that it is never whole on its way to
    /// a GPU.
    pub(crate) fn in_pieces(
        dtype: DType,
        shape: &[usize],
        source: impl Fn(Range<usize>) -> Result<Array> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        Tensor::sourced(dtype, shape, Source::Pieces(Arc::new(source)))
    }

    fn written(dtype: DType, shape: &[usize], write: impl FnOnce(&mut [u8])) -> Result<Tensor> {
        let write = |bytes: &mut [u8]| {
            write(bytes);
            Ok(())
        };
        written(&checked(dtype, shape)?, write).map(Tensor::host)
    }

    fn sourced(dtype: DType, shape: &[usize], source: Source) -> Result<Tensor> {
        Ok(Tensor(Arc::new(Copies { source: Some(source), ..Copies::new(checked(dtype, shape)?) })))
    }

    pub(crate) fn host(array: Array) -> Tensor {
        let ty = array.ty().clone();
        Tensor(Arc::new(Copies { host: array.into(), ..Copies::new(ty) }))
    }

    pub(crate) fn resident(ty: Type, resident: Resident) -> Tensor {
        Tensor(Arc::new(Copies { device: Some(resident), ..Copies::new(ty) }))
    }

    /// A new result that can be read only if the runs of `statuses` have passed their assertions.
    pub(crate) fn subject_to(mut self, statuses: &[Status]) -> Tensor {
        Arc::get_mut(&mut self.0).expect("a new result has one handle").statuses =
            statuses.to_vec();
        self
    }

    /// The runs that it comes from and that are not known to have passed their assertions.
    pub(crate) fn open_statuses(&self) -> impl Iterator<Item = &Status> {
        self.0.statuses.iter().filter(|status| !status.has_passed())
    }

    /// Waits for those runs, and gives the error of the first that failed.
    pub(crate) async fn confirm(&self) -> Result<()> {
        for status in &self.0.statuses {
            status.outcome().await?;
        }
        Ok(())
    }

    pub(crate) fn ty(&self) -> &Type {
        &self.0.ty
    }

    /// The value on the host, after waiting for it and downloading it if need be.
    pub(crate) fn array(&self) -> Result<Array> {
        if self.on_host().is_none() || self.open_statuses().next().is_some() {
            self.download()?;
        }
        Ok(self.on_host().expect("it was downloaded").clone())
    }

    /// The same, but what a source makes is not kept.
    pub(crate) fn passing_array(&self) -> Result<Array> {
        self.0
            .source
            .as_ref()
            .filter(|_| self.on_host().is_none())
            .map_or_else(|| self.array(), |source| source.whole(self.ty()))
    }

    /// Whether both have the same shape and numbers, in whatever dtypes. Neither is read whole if
    /// that can be avoided.
    pub(crate) fn has_values_of(&self, other: &Tensor) -> Result<bool> {
        let mut agrees = self.shape() == other.shape();
        let mut ranges = pieces_of(0..self.ty().elements());
        while let Some(range) = ranges.next().filter(|_| agrees) {
            let own = self.piece(range.clone())?;
            let other = other.piece(range)?;
            agrees = own == other
                || source::cast(&own, DType::F64)? == source::cast(&other, DType::F64)?;
        }
        Ok(agrees)
    }

    fn piece(&self, elements: Range<usize>) -> Result<Array> {
        if let Some(Source::Pieces(pieces)) = &self.0.source {
            return pieces(elements);
        }
        let array = self.array()?;
        let size = self.dtype().size();
        Tensor::from_bytes(
            self.dtype(),
            [elements.len()],
            &array.view()[elements.start * size..elements.end * size],
        )?
        .array()
    }

    /// Gives each tensor a copy on the host, in one wait for each GPU.
    pub(crate) async fn download_all(tensors: &[&Tensor]) -> Result<()> {
        let mut absent = Vec::new();
        for tensor in tensors.iter().filter(|tensor| tensor.on_host().is_none()) {
            match &tensor.0.source {
                Some(source) => drop(tensor.0.host.set(source.whole(tensor.ty())?)),
                None => absent.extend(tensor.0.device.as_ref().map(|memory| (tensor, memory))),
            }
        }
        let groups = Vec::from_iter(absent.chunk_by(|a, b| Arc::ptr_eq(&a.1.gpu, &b.1.gpu)));
        for together in groups {
            let parts = Vec::from_iter(
                together.iter().map(|(tensor, memory)| (tensor.ty(), &memory.pages[..])),
            );
            let arrays = together[0].1.gpu.download(&parts, || ()).await?;
            for ((tensor, _), array) in together.iter().zip(arrays) {
                tensor.0.host.get_or_init(|| array);
            }
        }
        for tensor in tensors {
            tensor.confirm().await?;
        }
        Ok(())
    }

    /// The same for one tensor. If it has to wait for a GPU, `meanwhile` can queue work that it
    /// does not wait for.
    pub(crate) async fn download_during(&self, meanwhile: impl FnOnce()) -> Result<()> {
        if let Some(Resident { gpu, pages, .. }) =
            self.0.device.as_ref().filter(|_| self.on_host().is_none())
        {
            drop(self.0.host.set(gpu.download(&[(self.ty(), pages)], meanwhile).await?.remove(0)));
        }
        self.download_async().await.map(drop)
    }

    /// The error of any run on its GPU that has failed unnoticed, even if the outputs are still
    /// held.
    pub(crate) fn report_failed_runs(&self) -> Result<()> {
        self.0.device.as_ref().map_or(Ok(()), |resident| resident.gpu.report_failure(Runs::All))
    }

    /// Its copy on the host, if it has one.
    pub(crate) fn on_host(&self) -> Option<&Array> {
        self.0.host.get()
    }

    /// Its memory on `gpu`, if it has any.
    pub(crate) fn memory(&self, gpu: &Arc<Gpu>) -> Option<&Resident> {
        self.0.device.as_ref().filter(|resident| Arc::ptr_eq(&resident.gpu, gpu))
    }

    /// The same value, with memory on `gpu`.
    pub(crate) fn on(&self, gpu: &Arc<Gpu>) -> Result<Tensor> {
        if self.memory(gpu).is_some() {
            return Ok(self.clone());
        }
        Ok(self.with(Some(match (&self.0.source, self.on_host()) {
            (Some(Source::Pieces(pieces)), None) => Resident::stream(gpu, self.ty(), pieces)?,
            _ => Resident::upload(gpu, &self.passing_array()?)?,
        })))
    }

    /// Whether it has a clone.
    pub(crate) fn is_held_elsewhere(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// The same value with no memory on a GPU, unless that is its only copy.
    pub(crate) fn off_device(&self) -> Option<Tensor> {
        (self.on_host().is_some() || self.0.source.is_some()).then(|| self.with(None))
    }

    fn with(&self, device: Option<Resident>) -> Tensor {
        let Copies { ty, host, source, statuses, .. } = &*self.0;
        let statuses = statuses.clone();
        Tensor(Arc::new(Copies {
            ty: ty.clone(),
            host: host.clone(),
            device,
            source: source.clone(),
            statuses,
        }))
    }

    /// Its one buffer on a GPU, to be overwritten, unless anything else holds that.
    pub(crate) fn into_buffer(self) -> Option<Buffer> {
        let resident = Arc::into_inner(self.0)?.device.filter(|resident| !resident.is_shared())?;
        <[Buffer; 1]>::try_from(resident.pages).ok().map(|[buffer]| buffer)
    }

    /// Makes sure that no other handle sees its memory on a GPU, which may then be overwritten.
    pub(crate) fn unshare(&mut self) -> Result<()> {
        let Some(resident) = &self.0.device else { return Ok(()) };
        if Arc::strong_count(&self.0) > 1 || resident.is_shared() {
            *self = self.with(Some(resident.unshared()?));
        }
        Ok(())
    }
}

fn checked(dtype: DType, shape: &[usize]) -> Result<Type> {
    let ty = Type::new(dtype, shape);
    ty.check().map_err(Error::Input)?;
    Ok(ty)
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.on_host() {
            _ if self.open_statuses().next().is_some() => {
                write!(f, "{} from a run that may have failed", self.ty())
            }
            Some(array) => array.fmt(f),
            None if self.0.device.is_none() => write!(f, "{}, not yet read", self.ty()),
            None => write!(f, "{} on the GPU", self.ty()),
        }
    }
}
