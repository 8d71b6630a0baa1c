//! Running one kernel as several dispatches, each over a range of its workgroups.
//!
//! WebGPU numbers a dispatch's workgroups from zero. So the shader of a kernel in parts adds the
//! first column of its part, which it reads from a last quad of its sizes. All else stays as it was,
//! and so do the results' bits. Other kernels' shaders have none of this.

use crate::Kernel;
use crate::sharing::{SIZES, sizes_declaration};

/// In the signature of every generated entry point.
const WORKGROUP: &str = "@builtin(workgroup_id) workgroup: vec3<u32>,";
const BODY: &str = ") {\n";

/// One dispatch of a kernel in parts.
pub struct Part {
    /// In place of [`Kernel::grid`].
    pub grid: [u32; 2],
    /// In place of [`Kernel::sizes`].
    pub sizes: Vec<u32>,
}

impl Kernel {
    /// The same kernel, in parts of so many columns of its grid.
    pub fn in_parts(&self, width: u32) -> Kernel {
        let (binding, quads) = (self.bindings.len(), self.sizes.len() / 4);
        let source = self.wgsl.replace(&sizes_declaration(binding, quads), "");
        let (head, rest) = source.split_once(WORKGROUP).expect("it was generated");
        let (signature, body) = rest.split_once(BODY).expect("it was generated");
        let wgsl = format!(
            "{head}@builtin(workgroup_id) in_part: vec3<u32>,{signature}{BODY}    \
             let workgroup = in_part + {SIZES}[{quads}].xyz;\n{}\n\n{}\n",
            body.trim_end(),
            sizes_declaration(binding, quads + 1),
        );
        let sizes = [&self.sizes[..], &[0; 4]].concat();
        Kernel { wgsl, sizes, part_width: Some(width), pattern: None, ..self.clone() }
    }

    /// Its dispatches in order, if it is in parts.
    pub fn parts(&self) -> Option<impl Iterator<Item = Part>> {
        let ([columns, rows], width) = (self.grid, self.part_width?);
        Some((0..columns).step_by(width as usize).map(move |first| {
            let mut sizes = self.sizes.clone();
            sizes[self.sizes.len() - 4] = first;
            Part { grid: [width.min(columns - first), rows], sizes }
        }))
    }
}
