//! Lossless delta encoding of a list of numbers, with run-length or Rice coding of the deltas.

use std::iter::repeat_n;

use serde::{Deserialize, Serialize};

/// A delta whose unary quotient would take this many bits is stored verbatim instead.
const OUTLIER_BITS: u32 = 16;
/// The number of sampled deltas from which the Rice parameters are chosen.
const SAMPLE_SIZE: usize = 64;

/// A non-empty list of numbers. It is stored with postcard, so the order of fields and variants must not change.
#[derive(Serialize, Deserialize)]
pub struct DeltaEncoding {
    first_number: i128,
    /// The greatest common divisor of the deltas, by which they are divided.
    divisor: i128,
    code: Code,
}

#[derive(Serialize, Deserialize)]
enum Code {
    /// Each delta with its run length. Consecutive ids or evenly spaced times take a few bytes.
    RunLength(Vec<(i128, u16)>),
    /// For irregular deltas, such as those of arrival times. Each `delta - min_delta` is a unary quotient, a zero, and
    /// `remainder_width` bits. A quotient of `OUTLIER_BITS` ones denotes the next element of `outliers`.
    Rice { count: usize, min_delta: i128, remainder_width: u32, bits: Vec<u8>, outliers: Vec<i128> },
}

impl DeltaEncoding {
    /// Selects the smaller of the two codes. Panics if `numbers` is empty.
    pub fn from_numbers(numbers: &[i128]) -> Self {
        let deltas: Vec<i128> = numbers.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let runs = deltas.chunk_by(|a, b| a == b).flat_map(|run| run.chunks(u16::MAX.into()));
        let mut runs: Vec<(i128, u16)> = runs.map(|run| (run[0], run.len() as u16)).collect();
        let divisor = runs.iter().fold(0, |divisor, (delta, _)| compute_gcd(delta.abs(), divisor)).max(1);
        runs.iter_mut().for_each(|(delta, _)| *delta /= divisor);
        let expand_runs =
            || runs.iter().flat_map(|(delta, run_length)| repeat_n(*delta, (*run_length).into())).collect::<Vec<_>>();
        // A run takes about two bytes, and a Rice code at least one bit for each delta.
        let rice_code = (runs.len() > 2 && runs.len() * 16 > deltas.len()).then(|| encode_rice(&expand_runs()));
        let get_encoded_size = |code: &Code| postcard::to_vec(code).expect("numbers always serialize").len();
        let code = [Code::RunLength(runs)]
            .into_iter()
            .chain(rice_code)
            .min_by_key(get_encoded_size)
            .expect("the list is not empty");
        Self { first_number: numbers[0], divisor, code }
    }

    /// Returns `None` if the encoding is corrupt.
    pub fn decode_numbers(&self) -> Option<Vec<i128>> {
        let mut numbers = vec![self.first_number];
        let mut push_delta = |delta: i128| {
            numbers.push(delta.checked_mul(self.divisor)?.checked_add(*numbers.last()?)?);
            Some(())
        };
        match &self.code {
            Code::RunLength(runs) => {
                runs.iter().try_for_each(|(delta, run_length)| (0..*run_length).try_for_each(|_| push_delta(*delta)))?
            }
            Code::Rice { count, min_delta, remainder_width, bits, outliers } => {
                let mut reader = BitReader { bytes: bits, bit_offset: 0 };
                let mut outliers = outliers.iter();
                for _ in 0..*count {
                    let quotient = (reader.peek_bits() as u16).trailing_ones();
                    reader.read_bits((quotient + 1).min(OUTLIER_BITS))?;
                    push_delta(match quotient {
                        OUTLIER_BITS => *outliers.next()?,
                        _ => min_delta.checked_add(
                            (reader.read_bits(*remainder_width)? | u128::from(quotient) << remainder_width)
                                .cast_signed(),
                        )?,
                    })?;
                }
            }
        }
        Some(numbers)
    }
}

fn compute_gcd(a: i128, b: i128) -> i128 {
    if b == 0 { a } else { compute_gcd(b, a % b) }
}

fn encode_rice(deltas: &[i128]) -> Code {
    // The stride is irregular, so that the sample does not alias with a periodic pattern.
    let sample_indexes = (0..SAMPLE_SIZE)
        .map(|iteration| (iteration * deltas.len() / SAMPLE_SIZE + iteration * iteration % 13) % deltas.len());
    let mut sample: Vec<i128> = sample_indexes.map(|index| deltas[index]).collect();
    sample.sort_unstable();
    let min_delta = if deltas.iter().all(|delta| *delta >= 0) { 0 } else { sample[1] };
    let compute_quotient = |delta: i128, remainder_width: u32| {
        u32::try_from((delta - min_delta) >> remainder_width).ok().filter(|quotient| *quotient < OUTLIER_BITS)
    };
    let get_outlier_cost = |delta: i128| OUTLIER_BITS + 8 * (delta.unsigned_abs().max(1).ilog2() / 7 + 1);
    let estimate_cost = |remainder_width: &u32| -> u32 {
        sample
            .iter()
            .map(|delta| {
                compute_quotient(*delta, *remainder_width)
                    .map_or_else(|| get_outlier_cost(*delta), |quotient| quotient + 1 + remainder_width)
            })
            .sum()
    };
    let remainder_width = (0..64).min_by_key(estimate_cost).unwrap_or(0);
    let (mut writer, mut outliers) = (BitWriter::default(), Vec::new());
    for &delta in deltas {
        if let Some(quotient) = compute_quotient(delta, remainder_width) {
            writer.write_bits((1 << quotient) - 1, quotient + 1);
            writer.write_bits((delta - min_delta).cast_unsigned(), remainder_width);
        } else {
            writer.write_bits(u128::MAX, OUTLIER_BITS);
            outliers.push(delta);
        }
    }
    writer.write_bits(0, 7);
    Code::Rice { count: deltas.len(), min_delta, remainder_width, bits: writer.bytes, outliers }
}

/// Packs bits into bytes, least significant bit first.
#[derive(Default)]
struct BitWriter {
    bytes: Vec<u8>,
    pending_bits: u128,
    pending_bit_count: u32,
}

impl BitWriter {
    /// Appends the lowest `width` bits of `value`. `width` is at most 64.
    fn write_bits(&mut self, value: u128, width: u32) {
        self.pending_bits |= (value & ((1 << width) - 1)) << self.pending_bit_count;
        self.pending_bit_count += width;
        while self.pending_bit_count >= 8 {
            self.bytes.push(self.pending_bits as u8);
            (self.pending_bits, self.pending_bit_count) = (self.pending_bits >> 8, self.pending_bit_count - 8);
        }
    }
}

struct BitReader<'a> {
    bytes: &'a [u8],
    bit_offset: usize,
}

impl BitReader<'_> {
    fn peek_bits(&self) -> u128 {
        let (remainder, mut word) = (&self.bytes[self.bit_offset / 8..], [0; 16]);
        let length = remainder.len().min(word.len());
        word[..length].copy_from_slice(&remainder[..length]);
        u128::from_le_bytes(word) >> (self.bit_offset % 8)
    }

    fn read_bits(&mut self, width: u32) -> Option<u128> {
        let value = self.peek_bits();
        self.bit_offset += width as usize;
        (width <= 64 && self.bit_offset <= self.bytes.len() * 8).then(|| value & ((1 << width) - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Encodes 1,000 numbers with deltas from `generate_delta`, and asserts that they round-trip.
    fn measure_bits_per_number(mut generate_delta: impl FnMut(i128) -> i128) -> f64 {
        let mut number = 1_700_000_000_000_000_000;
        let generate_number = |iteration| {
            number += generate_delta(iteration);
            number
        };
        let numbers: Vec<i128> = (0..1000).map(generate_number).collect();
        let encoded_bytes = postcard::to_vec(&DeltaEncoding::from_numbers(&numbers)).unwrap();
        assert_eq!(postcard::from_bytes::<DeltaEncoding>(&encoded_bytes).unwrap().decode_numbers().unwrap(), numbers);
        encoded_bytes.len() as f64 * 8.0 / 1000.0
    }

    #[test]
    fn encoded_size_is_close_to_entropy() {
        let mut random = fastrand::Rng::with_seed(1);
        assert!(measure_bits_per_number(|iteration| if iteration % 300 == 0 { 50 } else { 1 }) < 0.4);
        assert!(measure_bits_per_number(|iteration| if iteration % 3 == 0 { 1_000_000_000 } else { 0 }) < 1.6);
        assert!(measure_bits_per_number(|_| random.i128(-2..5)) < 4.0);
        // 1,000 arrivals per second, in microseconds, have an entropy of 11.4 bits each. One outlier adds little.
        let mut generate_arrival_delay = || (-(1.0 - random.f64()).ln() * 1000.0) as i128 * 1000;
        assert!(
            measure_bits_per_number(|iteration| if iteration == 500 {
                86_400_000_000_000
            } else {
                generate_arrival_delay()
            }) < 12.0
        );
    }

    #[test]
    fn deltas_of_any_magnitude_round_trip() {
        let mut random = fastrand::Rng::with_seed(2);
        for width in 0..110 {
            measure_bits_per_number(|_| random.i128(0..=1 << width));
            measure_bits_per_number(|_| random.i128(-1 << width..=1 << width) >> random.u32(..=width));
        }
    }

    #[test]
    fn rice_code_format_is_stable() {
        let decode_bytes = |bytes: &[u8]| postcard::from_bytes::<DeltaEncoding>(bytes).unwrap().decode_numbers();
        assert_eq!(
            decode_bytes(&[0, 20, 1, 8, 0, 0, 2, 0b1101_0010, 0, 0]).unwrap(),
            [0, 0, 10, 10, 20, 40, 40, 40, 40]
        );
        assert_eq!(decode_bytes(&[0, 20, 1, 8, 0, 0, 1, 0b1101_0010, 0]), None);
    }
}
