//! The reasons for which `pushdown` rejects a placeholder.

/// The operator at which the slider's bound stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Barrier {
    /// With the token index of the first SELECT that it limits.
    Limit(usize),
    DistinctOn,
    Window,
    Aggregation,
}

/// The reason why a placeholder is unsafe for paging.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Barrier(Barrier),
    /// The slider is compared with a value that is computed from the placeholder.
    Arithmetic,
    /// It bounds the slider, but OR admits rows without that bound.
    Disjunction,
    OtherColumn,
    NotLowerBound,
    Unparsed,
}

/// A placeholder whose value could change the rows of a page.
#[derive(Clone, Copy, Debug)]
pub struct Violation {
    /// The token index of the placeholder.
    pub index: usize,
    pub cause: Cause,
}
