//! The backend chain: for each formula, who may compute it, in order of preference.

use super::{Setting, own};
use crate::backend::cpu::{self, Recurrence};
use crate::backend::gpu::Findings;
use crate::{Error, Numerics, Processor, Result};
use gradloom_codegen::Assumption::{
    F16, Guards, Integers, Matrices, NonFinite, Rounding, SubgroupOrder, SubgroupSize,
};
use gradloom_codegen::{Assumption, ExactFamily, Family, suits_delta, suits_flash, suits_fourier};
use gradloom_ir::{Composite, DType, Formula, Graph, Node, Op};
use gradloom_passes::rewrite::ROUNDED_ERROR;

/// One way to compute a region.
#[derive(Debug)]
pub(crate) struct Link {
    pub name: &'static str,
    serves: fn(Formula) -> bool,
    pub engine: Engine,
    /// The declared error, as a share of each op's natural scale. Zero means the reference's bits.
    pub error: f64,
    /// What must hold of the GPU when it computes floats.
    assumes: &'static [Assumption],
}

/// What runs a link's work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Engine {
    Gpu(Family),
    Cpu { is_exact: bool },
    Reference,
}

/// The least error that a GPU link declares, unless it is exact.
const GPU_ERROR: f64 = 5e-6;
const FLASH_ERROR: f64 = 8e-6;

/// What exact kernels assume. They leave only ordinary numbers to the device's arithmetic.
const IEEE: &[Assumption] = &[Rounding, Guards];
/// What the others assume. Any kernel uses subgroups and f16 only where those hold.
const FLOATS: &[Assumption] = &[Rounding, Guards, NonFinite];
/// The same on matrix units.
const UNITS: &[Assumption] =
    &[Rounding, Guards, NonFinite, F16, SubgroupOrder, SubgroupSize, Matrices];

macro_rules! links {
    ($($name:literal $formula:pat => $engine:expr, $error:expr, $assumes:expr;)*) => {{
        use {Engine::*, Family::Exact, Formula::*};
        &[$(Link {
            name: $name,
            serves: |formula| matches!(formula, $formula),
            engine: $engine,
            error: $error,
            assumes: $assumes,
        }),*]
    }};
}

/// Each link's name, formula, engine, declared error and assumptions.
///
/// A formula's chain is the links that serve it, in this order. `place` finds their thresholds.
pub(crate) const LINKS: &[Link] = links! {
    "gpu stencil"            Matmul     => Gpu(Family::Stencil),               GPU_ERROR,     FLOATS;
    "gpu sliced tiles"       Matmul     => Gpu(Family::SlicedTiles),           8e-6,          FLOATS;
    "gpu f16 matrices"       Matmul     => Gpu(Family::RoundedMatrices),       ROUNDED_ERROR, UNITS;
    "gpu matrices"           Matmul     => Gpu(Family::Matrices),              8e-6,          UNITS;
    "gpu tiles"              Matmul     => Gpu(Family::Tiles),                 8e-6,          FLOATS;
    "gpu byte tiles"         Matmul     => Gpu(Family::ByteTiles),             GPU_ERROR,     FLOATS;
    "gpu matvec"             Matmul     => Gpu(Family::Matvec),                GPU_ERROR,     FLOATS;
    "gpu vector"          Vector { .. } => Gpu(Family::Vector),                GPU_ERROR,     FLOATS;
    "gpu split vector"    Vector { .. } => Gpu(Family::SplitVector),           GPU_ERROR,     FLOATS;
    "gpu flash decode"       Attention  => Gpu(Family::FlashDecode),           FLASH_ERROR,   FLOATS;
    "gpu flash f16 matrices" Attention  => Gpu(Family::RoundedFlashMatrices),  ROUNDED_ERROR, UNITS;
    "gpu flash matrices"     Attention  => Gpu(Family::FlashMatrices),         FLASH_ERROR,   UNITS;
    "gpu flash"              Attention  => Gpu(Family::Flash),                 FLASH_ERROR,   FLOATS;
    "gpu delta rule"         Recurrence => Gpu(Family::Delta),                 GPU_ERROR,     FLOATS;
    "gpu map"                Map        => Gpu(Family::Map),                   GPU_ERROR,     FLOATS;
    "gpu rows"              Rows { .. } => Gpu(Family::Rows),                  GPU_ERROR,     FLOATS;
    "gpu reduce"             Reduce     => Gpu(Family::Reduce),                GPU_ERROR,     FLOATS;
    "gpu scatter"            Scatter    => Gpu(Family::Scatter),               GPU_ERROR,     FLOATS;
    "gpu cumsum"             CumSum     => Gpu(Family::CumSum),                GPU_ERROR,     FLOATS;
    "gpu sort"               Sort       => Gpu(Family::Sort),                  GPU_ERROR,     FLOATS;
    "gpu strip"              Loop       => Gpu(Family::Strip),                 GPU_ERROR,     FLOATS;
    "gpu panel"              Panel      => Gpu(Family::Panel),                 8e-6,          FLOATS;
    "gpu fft"                Fourier    => Gpu(Family::Fourier),               GPU_ERROR,     FLOATS;
    "gpu own"                Own        => Gpu(Family::Own),                   GPU_ERROR,     &[];
    "gpu exact tiles"        Matmul     => Gpu(Exact(ExactFamily::Tiles)),     0.0,           IEEE;
    "gpu exact byte tiles"   Matmul     => Gpu(Exact(ExactFamily::ByteTiles)), 0.0,           IEEE;
    "gpu exact chains" Matmul | Vector { .. } => Gpu(Exact(ExactFamily::Chains)), 0.0,        IEEE;
    "gpu exact delta rule"   Recurrence => Gpu(Exact(ExactFamily::Delta)),     0.0,           IEEE;
    "gpu exact map"          Map        => Gpu(Exact(ExactFamily::Map)),       0.0,           IEEE;
    "gpu exact rows"        Rows { .. } => Gpu(Exact(ExactFamily::Rows)),      0.0,           IEEE;
    "gpu exact reduce"       Reduce     => Gpu(Exact(ExactFamily::Reduce)),    0.0,           IEEE;
    "gpu exact scatter"      Scatter    => Gpu(Exact(ExactFamily::Scatter)),   0.0,           IEEE;
    "gpu exact cumsum"       CumSum     => Gpu(Exact(ExactFamily::CumSum)),    0.0,           IEEE;
    "gpu exact sort"         Sort       => Gpu(Exact(ExactFamily::Sort)),      0.0,           IEEE;
    "gpu exact strip"        Loop       => Gpu(Exact(ExactFamily::Strip)),     0.0,           IEEE;
    "gpu exact panel"        Panel      => Gpu(Exact(ExactFamily::Panel)),     0.0,           IEEE;
    "cpu simd"               _          => Cpu { is_exact: false },            cpu::ERROR,    &[];
    "cpu exact"              _          => Cpu { is_exact: true },             0.0,           &[];
    "reference"              _          => Reference,                          0.0,           &[];
};

/// It ends every chain, and accepts everything.
pub(super) const REFERENCE: &Link = &LINKS[LINKS.len() - 1];

impl Link {
    pub fn named(name: &str) -> Result<&'static Link> {
        let names = || Vec::from_iter(LINKS.iter().map(|link| link.name));
        let link = LINKS.iter().find(|link| link.name == name);
        link.ok_or_else(|| Error::Input(format!("there is no link {name:?}, only {:?}", names())))
    }

    pub fn serves(&self, formula: Formula) -> bool {
        (self.serves)(formula)
    }

    pub fn processor(&self) -> Processor {
        match self.engine {
            Engine::Gpu(_) => Processor::Gpu,
            Engine::Cpu { .. } => Processor::Cpu,
            Engine::Reference => Processor::Reference,
        }
    }

    /// Why it cannot be trusted with `region` on a GPU with these findings, or `None` if it can.
    /// Every GPU link assumes integers, and nothing else to compute those or to move data.
    pub fn distrust(&self, region: &Graph, findings: &Findings) -> Option<String> {
        if self.processor() != Processor::Gpu {
            return None;
        }
        let on_floats = || findings.objection(self.assumes).filter(|_| !region.only_moves_floats());
        findings.objection(&[Integers]).or_else(on_floats)
    }

    /// Its error on one region. A GPU computes integers and moves data without any, and a user
    /// declares that of their own shader.
    pub fn error_on(&self, region: &Graph) -> f64 {
        match self.engine {
            Engine::Gpu(Family::Own) => own::declared_error(region).unwrap_or(self.error),
            Engine::Gpu(_) if region.only_moves_floats() => 0.0,
            _ => self.error,
        }
    }
}

/// Whether the links for attention as a whole may be asked. If not, other links take its parts.
pub(super) fn admits_flash(posture: Numerics, findings: &Findings) -> bool {
    posture.admits(FLASH_ERROR) && findings.objection(FLOATS).is_none()
}

/// Whether a composite stays whole for the links. Attention that the GPU may take, though not in
/// one piece, goes there in several.
pub(super) fn takes_whole(
    graph: &Graph,
    node: &Node,
    setting: &Setting,
    numerics: Numerics,
) -> bool {
    let owner = graph.owner(node);
    let posture = node.numerics.unwrap_or(numerics);
    let gpu_offers = |formula| {
        setting.chain.iter().filter(|entry| entry.failure.is_none()).any(
            |Entry { link, .. }| {
                link.processor() == Processor::Gpu
                    && link.serves(formula)
                    && posture.admits(link.error)
                    && setting.findings.objection(link.assumes).is_none()
            },
        )
    };
    match (&owner.op, &setting.gpu) {
        (Op::Composite(op), Ok(target)) if op.attention().is_some() => {
            let varying = setting.sharing.as_ref().map(|sharing| &sharing.varying);
            (gpu_offers(Formula::Attention) && suits_flash(graph, node, target, varying))
                || !gpu_offers(Formula::Matmul)
        }
        (Op::Composite(Composite::Delta), _) => {
            suits_delta(graph, node) && Recurrence::suits(&graph[owner.args[1]].ty)
        }
        (&Op::Composite(Composite::Fourier(op)), gpu) => {
            let x = &graph[owner.args[0]].ty;
            let target = gpu.as_ref().ok().filter(|_| x.dtype != DType::F64);
            let suits_gpu = target.is_some_and(|target| suits_fourier(op, x, target));
            let stays_on_host = target.is_none() || !gpu_offers(Formula::Matmul);
            (suits_gpu && gpu_offers(Formula::Fourier))
                || (stays_on_host && posture.admits(cpu::ERROR) && cpu::suits_fourier(x))
        }
        _ => true,
    }
}

/// A link in one device's chain.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub link: &'static Link,
    /// The flops from which it accepts work, if the user has set them in place of the cost model's
    /// crossover.
    pub threshold: Option<f64>,
    /// Why it takes no more work.
    pub failure: Option<String>,
}

/// The links that are asked before the reference: those of `names`, or else all.
pub(crate) fn entries(
    names: Option<&[String]>,
    thresholds: &[(String, f64)],
) -> Result<Vec<Entry>> {
    let links: Vec<&Link> = match names {
        Some(names) => names.iter().map(|name| Link::named(name)).collect::<Result<_>>()?,
        None => LINKS.iter().collect(),
    };
    let asked = links.into_iter().take_while(|link| link.engine != Engine::Reference);
    let mut entries =
        Vec::from_iter(asked.map(|link| Entry { link, threshold: None, failure: None }));
    for (name, flops) in thresholds {
        if Link::named(name)?.engine == Engine::Reference {
            return Err(Error::Input(
                "the reference accepts everything, so it has no threshold".into(),
            ));
        }
        if flops.is_nan() || *flops < 0.0 {
            return Err(Error::Input(format!(
                "a threshold is a number of flops, and {flops} is none"
            )));
        }
        entries
            .iter_mut()
            .filter(|entry| entry.link.name == name)
            .for_each(|entry| entry.threshold = Some(*flops));
    }
    Ok(entries)
}
