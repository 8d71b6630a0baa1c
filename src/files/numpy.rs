//! NumPy's `.npy` and `.npz` files.

use super::kinds::{NPY, ZIP, explained};
use super::{Staged, UnchangedFile};
use crate::{DType, Element, Error, Result, Tensor};
use gradloom_ir::Type;
use half::f16;
use npyz::{AutoSerialize, Deserialize, NpyFile, NpyHeader, Order, TypeChar, WriterBuilder};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Cursor, Read};
use std::path::Path;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// The header of an array of numbers takes under 256 bytes.
const LARGEST_HEADER: u64 = 512;

/// The array in a `.npy` file. Integers of 16 bits become i32, and u64 becomes i64.
pub fn read_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    reading(path.as_ref(), NPY, |file| decode(file))
}

/// Every array in an `.npz` file, by name.
pub fn read_npz(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    reading(path.as_ref(), ZIP, |file| {
        let mut archive = ZipArchive::new(file)?;
        let names = archive.file_names().map(|name| Ok(name?.to_string()));
        let names: Vec<String> = names.collect::<Outcome<_>>()?;
        let array = |name: String| {
            let stem = name.strip_suffix(".npy").ok_or(format!("{name:?} in it is no array"))?;
            let mut entry = archive.by_name(&name)?;
            let tensor = decode(&mut entry).map_err(|cause| format!("array {stem:?}: {cause}"))?;
            Ok((stem.into(), tensor))
        };
        names.into_iter().map(array).collect()
    })
}

/// Writes a `.npy` file, in which bf16 becomes f32. An existing one is replaced whole or not at all.
pub fn write_npy(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    let bytes = encode(tensor.download()?).map_err(|cause| Error::file(path.as_ref(), cause))?;
    Staged::new(path.as_ref(), &bytes[..])?.commit()
}

/// The same for an `.npz` file.
pub fn write_npz<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> Result<()> {
    let pack = || -> Outcome<Vec<u8>> {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
        let mut names = BTreeSet::new();
        for (name, tensor) in tensors {
            if !names.insert(name) {
                return Err(format!("two tensors are called {name:?}").into());
            }
            archive.start_file(format!("{name}.npy"), options.large_file(true))?;
            std::io::Write::write_all(&mut archive, &encode(tensor)?)?;
        }
        Ok(archive.finish()?.into_inner())
    };
    let bytes = pack().map_err(|cause| Error::file(path.as_ref(), cause))?;
    Staged::new(path.as_ref(), &bytes[..])?.commit()
}

fn reading<T>(
    path: &Path,
    kind: &str,
    read: impl FnOnce(&mut BufReader<UnchangedFile>) -> Outcome<T>,
) -> Result<T> {
    let mut file = BufReader::new(UnchangedFile::open(path)?);
    read(&mut file).map_err(|cause| explained(Error::file(path, cause), path, kind))
}

fn decode(mut reader: impl Read) -> Outcome<Tensor> {
    let header = NpyHeader::from_reader(reader.by_ref().take(LARGEST_HEADER))
        .map_err(|cause| format!("it has no whole header of an array of numbers: {cause}"))?;
    let file = NpyFile::with_header(header, &mut reader);
    let npyz::DType::Plain(ty) = file.dtype() else { return Err("it holds records".into()) };
    let tensor = match (ty.type_char(), ty.size_field()) {
        (TypeChar::Bool, 1) => tensor::<bool, bool>(file),
        (TypeChar::Float, 2) => tensor::<f16, f16>(file),
        (TypeChar::Float, 4) => tensor::<f32, f32>(file),
        (TypeChar::Float, 8) => tensor::<f64, f64>(file),
        (TypeChar::Int, 1) => tensor::<i8, i8>(file),
        (TypeChar::Int, 2) => tensor::<i16, i32>(file),
        (TypeChar::Int, 4) => tensor::<i32, i32>(file),
        (TypeChar::Int, 8) => tensor::<i64, i64>(file),
        (TypeChar::Uint, 1) => tensor::<u8, u8>(file),
        (TypeChar::Uint, 2) => tensor::<u16, i32>(file),
        (TypeChar::Uint, 4) => tensor::<u32, u32>(file),
        (TypeChar::Uint, 8) => tensor::<u64, i64>(file),
        _ => Err(format!("its dtype {ty} is not supported").into()),
    }?;
    // An archive compares its checksum only at the end of an entry.
    match reader.read(&mut [0])? {
        0 => Ok(tensor),
        _ => Err("it has more data after its array".into()),
    }
}

fn tensor<Stored: Deserialize + Copy, T: Element + TryFrom<Stored>>(
    file: NpyFile<impl Read>,
) -> Outcome<Tensor> {
    let shape = file.shape().iter().map(|&length| usize::try_from(length));
    let shape = shape.collect::<Result<Vec<_>, _>>()?;
    let ty = Type::new(T::DTYPE, &shape);
    ty.check()?;
    let (order, strides) = (file.order(), file.strides().to_vec());
    let stored = file.into_vec::<Stored>().map_err(|cause| format!("it is not whole: {cause}"))?;
    let place = |at: usize| match order {
        Order::C => at,
        Order::Fortran => {
            ty.index_of(at).iter().zip(&strides).map(|(i, &step)| i * step as usize).sum()
        }
    };
    let elements = (0..stored.len()).map(|at| T::try_from(stored[place(at)]).ok());
    let elements = elements.collect::<Option<Vec<T>>>().ok_or("a number is too large for i64")?;
    Ok(Tensor::new(&elements, shape)?)
}

fn encode(tensor: &Tensor) -> Outcome<Vec<u8>> {
    match tensor.dtype() {
        DType::Bool => bytes::<bool>(tensor),
        DType::F16 => bytes::<f16>(tensor),
        DType::F32 | DType::BF16 => bytes::<f32>(tensor),
        DType::F64 => bytes::<f64>(tensor),
        DType::I8 => bytes::<i8>(tensor),
        DType::I32 => bytes::<i32>(tensor),
        DType::I64 => bytes::<i64>(tensor),
        DType::U8 => bytes::<u8>(tensor),
        DType::U32 => bytes::<u32>(tensor),
        other => Err(format!("NumPy has no {other}").into()),
    }
}

fn bytes<T: Element + AutoSerialize>(tensor: &Tensor) -> Outcome<Vec<u8>> {
    let shape = Vec::from_iter(tensor.shape().iter().map(|&length| length as u64));
    let mut bytes = Vec::new();
    let options = npyz::WriteOptions::<T>::new().default_dtype().shape(&shape);
    let mut writer = options.writer(&mut bytes).begin_nd()?;
    writer.extend(tensor.cast(T::DTYPE)?.to_vec::<T>()?)?;
    writer.finish()?;
    Ok(bytes)
}
