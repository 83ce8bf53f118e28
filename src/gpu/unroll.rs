//! Unrolls the loops marked `@unroll`.
//!
//! An array stays in registers only if every index into it is a constant. WGSL has no way to ask for that, and where a
//! driver leaves such a loop rolled, a matmul runs at an eighth of its speed.

use std::collections::HashMap;

use wesl::syntax::{
    Attribute, BinaryOperator, CompoundStatement, DeclarationKind, Expression, ForStatement, GlobalDeclaration,
    LiteralExpression, Statement, StatementNode, TranslationUnit,
};

type Constants = HashMap<String, Expression>;

/// What becomes of a marked loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loops {
    Unrolled,
    /// The loop stays as written, and the driver decides.
    Plain,
    /// The loop steps in a way that a driver cannot count, and so cannot unroll.
    Rolled,
}

/// Rewrites the marked loops. Each must read `for (var i = A; i < B; i++)`, with constant bounds, and must not `break`.
pub fn unroll(module: &mut TranslationUnit, wanted: Loops) -> Result<(), String> {
    let constant = |node: &GlobalDeclaration| match node {
        GlobalDeclaration::Declaration(it) if it.kind == DeclarationKind::Const => {
            Some((it.ident.to_string(), it.initializer.as_ref()?.node().clone()))
        }
        _ => None,
    };
    let constants = module.global_declarations.iter().filter_map(|node| constant(node.node())).collect();
    module.global_declarations.iter_mut().try_for_each(|node| match node.node_mut() {
        GlobalDeclaration::Function(function) => unroll_within(&mut function.body, &constants, wanted),
        _ => Ok(()),
    })
}

fn unroll_within(block: &mut CompoundStatement, constants: &Constants, wanted: Loops) -> Result<(), String> {
    for statement in block.statements.iter_mut().map(StatementNode::node_mut) {
        let inner = match statement {
            Statement::Compound(block) => vec![block],
            Statement::For(it) => vec![&mut it.body],
            Statement::While(it) => vec![&mut it.body],
            Statement::Loop(it) => vec![&mut it.body],
            Statement::If(it) => (it.else_if_clauses.iter_mut().map(|clause| &mut clause.body))
                .chain([&mut it.if_clause.body])
                .chain(it.else_clause.as_mut().map(|clause| &mut clause.body))
                .collect(),
            _ => Vec::new(),
        };
        inner.into_iter().try_for_each(|block| unroll_within(block, constants, wanted))?;
        let is_mark = |attribute: &Attribute| matches!(attribute, Attribute::Custom(it) if it.name == "unroll");
        if let Statement::For(marked) = statement
            && marked.attributes.iter().any(|attribute| is_mark(attribute.node()))
        {
            let iterations = iterations(marked, constants).ok_or_else(|| format!("cannot unroll {marked}"))?;
            marked.attributes.clear();
            match (wanted, marked.update.as_deref()) {
                (Loops::Unrolled, _) => *statement = block_of(iterations),
                (Loops::Rolled, Some(Statement::Increment(it))) if iterations.len() > 1 => {
                    let step = format!("{0} += 1 + ({0} >> 31);", it.expression).parse::<Statement>();
                    marked.update = Some(step.map_err(|cause| cause.to_string())?.into());
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// Returns the blocks `{ let i = A; body } { let i = A + 1; body } …`.
fn iterations(marked: &ForStatement, constants: &Constants) -> Option<Vec<Statement>> {
    let (Statement::Declaration(counter), Expression::Binary(test), Statement::Increment(_)) =
        (marked.initializer.as_ref()?.node(), marked.condition.as_ref()?.node(), marked.update.as_ref()?.node())
    else {
        return None;
    };
    let end = value(&test.right, constants).filter(|_| test.operator == BinaryOperator::LessThan)?;
    let iteration = |index: u32| {
        let mut counter = counter.clone();
        counter.kind = DeclarationKind::Let;
        counter.initializer = Some(Expression::Literal(LiteralExpression::U32(index)).into());
        block_of(vec![Statement::Declaration(counter), Statement::Compound(marked.body.clone())])
    };
    Some((value(counter.initializer.as_ref()?, constants)?..end).map(iteration).collect())
}

fn block_of(statements: Vec<Statement>) -> Statement {
    let statements = statements.into_iter().map(Into::into).collect();
    Statement::Compound(CompoundStatement { attributes: Vec::new(), statements })
}

/// Evaluates a constant integer expression.
fn value(expression: &Expression, constants: &Constants) -> Option<u32> {
    match expression {
        Expression::Literal(LiteralExpression::U32(number)) => Some(*number),
        Expression::Literal(LiteralExpression::AbstractInt(number)) => (*number).try_into().ok(),
        Expression::Parenthesized(inner) => value(&inner.expression, constants),
        Expression::TypeOrIdentifier(name) => value(constants.get(&name.ident.to_string())?, constants),
        Expression::Binary(it) => {
            let operation = match it.operator {
                BinaryOperator::Addition => u32::checked_add,
                BinaryOperator::Subtraction => u32::checked_sub,
                BinaryOperator::Multiplication => u32::checked_mul,
                BinaryOperator::Division => u32::checked_div,
                _ => return None,
            };
            operation(value(&it.left, constants)?, value(&it.right, constants)?)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    fn unrolled(wgsl: &str) -> Result<String, String> {
        let mut module = wgsl.parse().unwrap();
        super::unroll(&mut module, super::Loops::Unrolled).map(|()| module.to_string().split_whitespace().collect())
    }

    #[test]
    fn a_marked_loop_becomes_one_block_for_each_iteration() {
        let wgsl = "const N = 3u; fn f() { if true { @unroll for (var i = 1u; i < (N + 3) / 2; i++) { g(i); } } }";
        assert!(unrolled(wgsl).unwrap().ends_with("iftrue{{{leti=1u;{g(i);}}{leti=2u;{g(i);}}}}}"));
        assert!(unrolled("fn f(n: u32) { @unroll for (var i = 0u; i < n; i++) {} }").is_err());
    }
}
