//! Detects new rows below the position, caused by reused ids or a database clock that was set back. The position is
//! rewound if the target value can be determined. Otherwise the listener is put on hold.

mod clock;
mod fingerprint;
mod hold;
mod ids;

pub use clock::ClockMonitor;
pub use hold::Hold;
pub use ids::IdMonitor;
