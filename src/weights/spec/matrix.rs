//! Which of a checkpoint's tensors make one matrix on the GPU, and in what order their rows come.

use std::ops::Range;

use crate::weights::spec::gguf_order::GgufOrder;
use crate::weights::spec::manifest::TensorId;
use crate::weights::spec::sharding::Sharding;

/// A linear module, or a tensor of all experts: weights that a checkpoint stores and quantises as one.
#[derive(Clone, Debug)]
pub struct Module {
    /// The names of the module's scales start with this.
    pub name: String,
    /// This is the name of the module's tensor of weights.
    pub weight: String,
    /// This is the shape of the weights without their last axis, the columns.
    pub row_shape: Vec<u64>,
    /// This is the name of the bias, whose shape is `row_shape`.
    pub bias: Option<String>,
    /// This is the module's name in a LoRA adapter, if it can have one.
    pub lora_name: Option<String>,
    /// Whether a tensor of all experts, if it is plain floats, has the columns as its second axis and the rows as its last.
    pub is_transposed: bool,
}

impl Module {
    /// Describes a module whose weights are `{name}.weight`, of the shape `[rows, columns]`.
    fn linear(name: String, rows: u64) -> Self {
        let (weight, lora_name) = (format!("{name}.weight"), Some(name.clone()));
        Self { name, weight, row_shape: vec![rows], bias: None, lora_name, is_transposed: false }
    }

    pub fn rows(&self) -> u64 {
        self.row_shape.iter().product()
    }

    /// Returns the rows of each expert in a tensor of all experts, or else all rows.
    pub fn expert_rows(&self) -> u64 {
        self.row_shape[self.row_shape.len() - 1]
    }

    /// Returns the shape of a tensor that has `length` items for each row.
    pub fn shape(&self, length: u64) -> Vec<u64> {
        [&self.row_shape[..], &[length]].concat()
    }

    /// Returns the shape in which the weights are stored as plain floats.
    pub fn float_shape(&self, columns: u32) -> Vec<u64> {
        let mut shape = self.shape(columns.into());
        if self.is_transposed {
            shape.swap(1, 2);
        }
        shape
    }
}

/// A run of consecutive rows of one module.
#[derive(Clone, Debug)]
pub struct Part {
    pub module: usize,
    pub rows: Range<u64>,
}

/// The rows of a matrix that latent attention takes apart: for each head, those of its key and then of its value.
#[derive(Clone, Copy, Debug)]
pub struct HeadSplit {
    pub heads: u32,
    pub key_rows: u32,
    pub value_rows: u32,
}

/// What a matrix does in its model, as far as that decides how many bits it gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It makes attention's queries, keys or values, or the latents that they come from.
    AttentionInput,
    /// It is part of an MLP, or of a stack of experts.
    FeedForward,
    Head,
    /// It is both the LM head and the embedding.
    TiedHead,
    /// It is a table of which a token reads one row, and so can stay in host memory as experts can.
    Lookup,
    Other,
}

/// One matrix on the GPU, made of the modules that share its input.
#[derive(Clone, Debug)]
pub struct MatrixSpec {
    pub(in crate::weights) modules: Vec<Module>,
    /// Each expert has equally many parts, and the experts follow each other.
    pub(super) parts: Vec<Part>,
    /// A dense matrix counts as one expert.
    pub experts: u32,
    pub columns: u32,
    /// Whether an expert's parts, all of one height, take turns row by row. If not, they follow each other.
    pub(in crate::weights) interleaved: bool,
    /// The weight of the norm that feeds the matrix. It tells the quantiser which columns matter most.
    pub(in crate::weights) input_norm_weight: Option<TensorId>,
    pub(in crate::weights) quantisable: bool,
    pub(in crate::weights) role: Role,
    pub(in crate::weights) head_split: Option<HeadSplit>,
    pub(in crate::weights) gguf_order: GgufOrder,
    pub(super) sharding: Sharding,
}

impl MatrixSpec {
    /// Fuses modules, given as `(name, rows)`, one below the other.
    pub fn stacked(modules: impl IntoIterator<Item = (String, u32)>, columns: u32) -> Self {
        let modules: Vec<_> = modules.into_iter().map(|(name, rows)| Module::linear(name, rows.into())).collect();
        let parts = modules.iter().enumerate().map(|(index, module)| Part { module: index, rows: 0..module.rows() });
        let parts = parts.collect();
        Self {
            modules,
            parts,
            experts: 1,
            columns,
            interleaved: false,
            input_norm_weight: None,
            quantisable: true,
            role: Role::Other,
            head_split: None,
            gguf_order: GgufOrder::default(),
            sharding: Sharding::default(),
        }
    }

    /// Describes a matrix that is one module.
    pub fn single(module: String, rows: u32, columns: u32) -> Self {
        Self::stacked([(module, rows)], columns)
    }

    /// Fuses two modules whose rows alternate, so that a gated activation finds its two inputs side by side.
    pub fn paired(modules: [String; 2], rows: u32, columns: u32) -> Self {
        Self { interleaved: true, ..Self::stacked(modules.map(|module| (module, rows)), columns) }
    }

    /// Does as [`paired`](Self::paired) does, with the upper and the lower half of one module of `2 · rows` rows.
    pub fn halves(module: String, rows: u32, columns: u32) -> Self {
        Self::cut(Module::linear(module, 2 * u64::from(rows)), 1, rows, columns, true)
    }

    /// Takes all experts from the one tensor of that name: `[experts, rows, columns]`, or `[experts, 2 · rows,
    /// columns]` if each has [`halves`](Self::halves).
    pub fn stacked_experts(tensor: String, experts: u32, rows: u32, columns: u32, halves: bool) -> Self {
        let row_shape = vec![experts.into(), u64::from(rows) * if halves { 2 } else { 1 }];
        Self::cut(
            Module {
                name: tensor.clone(),
                weight: tensor,
                row_shape,
                bias: None,
                lora_name: None,
                is_transposed: false,
            },
            experts,
            rows,
            columns,
            halves,
        )
    }

    /// Joins dense matrices of one shape and without biases as the experts of one matrix. There must be at least one.
    pub fn experts(experts: Vec<Self>) -> Self {
        let form = |spec: &Self| (spec.rows(), spec.columns, spec.interleaved, spec.expert_parts(0).len());
        let mut all = Self { modules: Vec::new(), parts: Vec::new(), experts: 0, ..experts[0].clone() };
        for expert in experts {
            assert!(expert.experts == 1 && !expert.has_bias(), "an expert is dense and has no bias");
            assert!(all.experts == 0 || form(&all) == form(&expert), "experts have one shape");
            let earlier = all.modules.len();
            all.parts.extend(expert.parts.into_iter().map(|part| Part { module: earlier + part.module, ..part }));
            all.modules.extend(expert.modules);
            all.experts += 1;
        }
        all
    }

    /// Cuts `module` into parts of `rows` rows.
    fn cut(module: Module, experts: u32, rows: u32, columns: u32, interleaved: bool) -> Self {
        let starts = (0..module.rows()).step_by(rows as usize);
        let parts = starts.map(|start| Part { module: 0, rows: start..start + u64::from(rows) }).collect();
        Self { modules: vec![module], parts, experts, interleaved, ..Self::stacked([], columns) }
    }

    /// Says whether every module has a `.bias`.
    pub fn with_bias(mut self, bias: bool) -> Self {
        assert!(!bias || self.experts == 1, "experts have no bias");
        for module in &mut self.modules {
            module.bias = bias.then(|| format!("{}.bias", module.name));
        }
        self
    }

    /// Gives [stacked experts](Self::stacked_experts) the `[experts, rows]` biases in the tensor of that name.
    pub fn with_expert_biases(mut self, tensor: String) -> Self {
        assert_eq!(self.modules[0].row_shape.len(), 2, "the experts are one tensor");
        self.modules[0].bias = Some(tensor);
        self
    }

    /// Says whether [stacked experts](Self::stacked_experts) in plain floats are stored as `[experts, columns, rows]`.
    pub fn with_transposed_floats(mut self, is_transposed: bool) -> Self {
        assert_eq!(self.modules[0].row_shape.len(), 2, "the experts are one tensor");
        self.modules[0].is_transposed = is_transposed;
        self
    }

    /// Takes the bias of another module, as a tied head does.
    pub fn with_bias_from(mut self, module: String) -> Self {
        assert_eq!(self.parts.len(), 1, "one bias serves one part");
        self.modules[0].bias = Some(format!("{module}.bias"));
        self
    }

    /// Names the weight of the norm that the matrix's input comes from, if it does.
    pub fn with_input_norm(self, norm_weight: impl Into<Option<TensorId>>) -> Self {
        Self { input_norm_weight: norm_weight.into(), ..self }
    }

    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub fn with_gguf_order(self, gguf_order: GgufOrder) -> Self {
        Self { gguf_order, ..self }
    }

    /// Keeps the weights as they are stored, whatever the `Quant`.
    pub fn unquantised(self) -> Self {
        Self { quantisable: false, ..self }
    }

    /// Describes the `kv_b_proj` of latent attention, which the kernels take apart by heads.
    pub fn split_by_heads(module: String, split: HeadSplit, columns: u32) -> Self {
        let rows = split.heads * (split.key_rows + split.value_rows);
        Self { head_split: Some(split), role: Role::AttentionInput, ..Self::single(module, rows, columns) }
    }

    /// Sets the name that a LoRA adapter has for the modules. A matrix that no matmul reads cannot have one, and gets
    /// `None`.
    pub fn with_lora_name(mut self, name: Option<&str>) -> Self {
        self.modules.iter_mut().for_each(|module| module.lora_name = name.map(Into::into));
        self
    }

    /// Returns the rows of one expert.
    pub fn rows(&self) -> u32 {
        self.expert_parts(0).iter().map(|part| (part.rows.end - part.rows.start) as u32).sum()
    }

    /// Returns the rows of all experts together.
    pub(in crate::weights) fn all_rows(&self) -> u64 {
        u64::from(self.experts) * u64::from(self.rows())
    }

    pub(in crate::weights) fn has_bias(&self) -> bool {
        self.modules[0].bias.is_some() && !self.sharding.omits_bias
    }

    pub(in crate::weights) fn has_expert_biases(&self) -> bool {
        self.has_bias() && self.modules[0].row_shape.len() == 2
    }

    /// Whether a token reads so little of the matrix that it may stay in host memory.
    pub(in crate::weights) fn may_stay_on_host(&self) -> bool {
        self.experts > 1 || self.role == Role::Lookup
    }

    /// Returns, for each row of an expert on the GPU, the row that it would be if the parts lay one below the other.
    pub(in crate::weights) fn unfused_rows(&self) -> Vec<u32> {
        let (rows, parts) = (self.rows(), self.expert_parts(0).len() as u32);
        if !self.interleaved {
            return (0..rows).collect();
        }
        (0..rows).map(|row| row % parts * (rows / parts) + row / parts).collect()
    }

    /// Returns the expert that a module belongs to, and its rows there if the parts lay one below the other.
    pub(in crate::weights) fn place_of(&self, module: usize) -> (u32, Range<u32>) {
        let modules_per_expert = self.modules.len() / self.experts as usize;
        let expert = module / modules_per_expert;
        let first_row: u64 = self.modules[expert * modules_per_expert..module].iter().map(Module::rows).sum();
        (expert as u32, first_row as u32..(first_row + self.modules[module].rows()) as u32)
    }

    /// Lists the experts that a module has rows of, each with those rows of the module.
    #[cfg(not(target_arch = "wasm32"))]
    pub(in crate::weights) fn experts_of(&self, module: usize) -> impl Iterator<Item = (usize, Range<u64>)> + use<> {
        let first = module / self.modules.len().div_ceil(self.experts as usize);
        let (rows, each) = (self.modules[module].rows(), self.modules[module].expert_rows());
        (first..).zip((0..rows).step_by(each as usize).map(move |start| start..start + each))
    }

    /// Returns the name of the one parameter in which transformers holds all these experts, such as
    /// `mlp.experts.gate_up_proj`. Its shape is `[experts, rows, columns]`.
    pub(in crate::weights) fn stacked_experts_name(&self) -> Option<String> {
        let first = &self.modules[0];
        if first.row_shape.len() == 2 {
            return Some(first.weight.clone());
        }
        let (parent, projection) = first.name.split_once(".experts.0.")?;
        let projection = if projection == "gate_proj" { "gate_up_proj" } else { projection };
        Some(format!("{parent}.experts.{projection}"))
    }

    pub(in crate::weights) fn expert_parts(&self, expert: usize) -> &[Part] {
        let count = self.parts.len() / self.experts as usize;
        &self.parts[expert * count..][..count]
    }
}
