//! Makes a copy of a `torch.save` file without the values that only Python can build.
//!
//! burn's reader, like every other in Rust, refuses a file with a subclass of `dict` or `list`, an object that holds
//! tensors, or a complex tensor. This module simulates the pickle's stack, builds nothing, and rewrites a few opcodes.
//! A subclassed container becomes a plain one, an object loses its attributes unless it is a `torch.nn.Module`, and a
//! complex tensor becomes `None`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use tempfile::NamedTempFile;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

/// The most bytes of a pickle that are scanned. Tensor values are stored outside the pickle, and do not count.
const LONGEST_PICKLE: u64 = 64 << 20;

/// What is known of a value on the pickle's stack.
#[derive(Clone, Copy, Default)]
struct PickleValue<'a> {
    /// The text of a string, the name of a class, or the little-endian bytes of a number.
    text: &'a [u8],
    /// If the pickle creates the value by calling a Python class or function, the byte offset just after that call.
    made_at: Option<usize>,
    /// Whether the value is the storage of a complex tensor, or is built from that storage.
    is_complex: bool,
    /// Whether the value is a dictionary with the attributes of a `torch.nn.Module`.
    is_module_state: bool,
}

/// A byte range of a pickle, and the opcodes that replace it.
type OpcodePatch = (Range<usize>, Vec<u8>);

/// Writes a temporary copy of the `torch.save` file at `path`, with its pickle rewritten so that burn's reader accepts
/// it. Returns `None` if the file has nothing that can be rewritten.
pub(super) fn plain_copy(path: &Path) -> io::Result<Option<NamedTempFile>> {
    let (mut file, mut copy) = (File::open(path)?, NamedTempFile::new()?);
    let Ok(mut archive) = ZipArchive::new(&file) else {
        file.rewind()?;
        // The older, non-zip format of `torch.save` has three header pickles, a fourth that describes the tensors, and
        // then the tensors' values.
        let Some((mended, len)) = mend(&read_pickle(&file)?, 4) else {
            return Ok(None);
        };
        file.seek(SeekFrom::Start(len as u64))?;
        copy.write_all(&mended)?;
        return io::copy(&mut file, &mut copy).map(|_| Some(copy));
    };
    let count = archive.len();
    let is_pickle = |index: &usize| {
        let entry = archive.by_index_raw(*index);
        entry.is_ok_and(|entry| entry.name_raw().ends_with(b"data.pkl"))
    };
    let Some(pickle) = (0..count).find(is_pickle) else {
        return Ok(None);
    };
    let mut entry = archive.by_index(pickle)?;
    let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
    let Some((mended, _)) = mend(&read_pickle(&mut entry)?, 1) else {
        return Ok(None);
    };
    drop(entry);
    let mut writer = ZipWriter::new(&mut copy);
    writer.start_file(
        name,
        SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored),
    )?;
    writer.write_all(&mended)?;
    for index in (0..count).filter(|&index| index != pickle) {
        writer.raw_copy_file(archive.by_index_raw(index)?)?;
    }
    writer.finish()?;
    Ok(Some(copy))
}

fn read_pickle(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source
        .take(LONGEST_PICKLE)
        .read_to_end(&mut bytes)
        .map(|_| bytes)
}

/// Rewrites the first `count` pickles in `bytes` so that burn's reader accepts them, and returns them with their
/// original length. Returns `None` if they need no edit or cannot be parsed.
fn mend(bytes: &[u8], count: usize) -> Option<(Vec<u8>, usize)> {
    let (mut input, mut edits) = (PickleCursor { bytes, at: 0 }, Vec::new());
    (0..count).try_for_each(|_| follow(&mut input, &mut edits))?;
    edits.first()?;
    edits.sort_by_key(|(range, _)| (range.start, range.end));
    edits.dedup();
    let (mut mended, mut copied) = (Vec::new(), 0);
    for (range, opcodes) in edits {
        mended.extend([bytes.get(copied..range.start)?, &opcodes].concat());
        copied = range.end;
    }
    mended.extend(&bytes[copied..input.at]);
    Some((mended, input.at))
}

struct PickleCursor<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> PickleCursor<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        let taken = self.bytes[self.at..].get(..len)?;
        self.at += len;
        Some(taken)
    }

    /// Reads a little-endian number of `len` bytes.
    fn number(&mut self, len: usize) -> Option<usize> {
        self.take(len).map(little_endian)
    }

    /// Reads a value of `len` bytes.
    fn value(&mut self, len: usize) -> Option<PickleValue<'a>> {
        Some(PickleValue {
            text: self.take(len)?,
            ..PickleValue::default()
        })
    }

    /// Reads a value that is prefixed by its length, a number of `len` bytes.
    fn string(&mut self, len: usize) -> Option<PickleValue<'a>> {
        self.number(len).and_then(|len| self.value(len))
    }

    fn line(&mut self) -> Option<&'a [u8]> {
        let len = self.bytes[self.at..]
            .iter()
            .position(|byte| *byte == b'\n')?;
        self.take(len + 1)?.get(..len)
    }
}

fn little_endian(bytes: &[u8]) -> usize {
    let digits = bytes.iter().rev();
    digits.fold(0, |number, digit| number << 8 | usize::from(*digit))
}

/// Simulates one pickle's stack to its end, and adds to `edits` the opcode patches without which burn's reader would
/// refuse it. Returns `None` if the pickle is malformed or has an opcode that `torch.save` does not write.
fn follow(input: &mut PickleCursor<'_>, edits: &mut Vec<OpcodePatch>) -> Option<()> {
    let (mut stack, mut marks, mut memo) =
        (Vec::<PickleValue<'_>>::new(), Vec::new(), HashMap::new());
    loop {
        let (start, opcode) = (input.at, input.take(1)?[0]);
        let taken = match opcode {
            b't' | 0x91 | b'e' | b'u' | 0x90 => stack.len().checked_sub(marks.pop()?)?,
            0x85 | b'Q' | b'b' | b'a' => 1,
            0x86 | b'R' | 0x81 | 0x93 | b's' => 2,
            0x87 | 0x92 => 3,
            _ => 0,
        };
        let taken = stack.split_off(stack.len().checked_sub(taken)?);
        let is_complex = taken.iter().any(|value| value.is_complex);
        let plain = PickleValue::default();
        match opcode {
            b'.' => return Some(()),
            b'(' => marks.push(stack.len()),
            // PROTO and FRAME are skipped. Edits may change a frame's length, but burn's reader does not check it.
            0x80 => _ = input.take(1)?,
            0x95 => _ = input.take(8)?,
            // These opcodes store the top of the stack in the pickle's memo, or push a value from the memo.
            b'q' => _ = memo.insert(input.number(1)?, *stack.last()?),
            b'r' => _ = memo.insert(input.number(4)?, *stack.last()?),
            0x94 => _ = memo.insert(memo.len(), *stack.last()?),
            b'h' => stack.push(*memo.get(&input.number(1)?)?),
            b'j' => stack.push(*memo.get(&input.number(4)?)?),
            // These opcodes push a number, a string or bytes. They differ in the size of the value or of its length.
            b'K' => stack.push(input.value(1)?),
            b'M' => stack.push(input.value(2)?),
            b'J' => stack.push(input.value(4)?),
            b'G' => stack.push(input.value(8)?),
            0x8c | b'U' | b'C' | 0x8a => stack.push(input.string(1)?),
            b'X' | b'T' | b'B' | 0x8b => stack.push(input.string(4)?),
            0x8d | 0x8e | 0x96 => stack.push(input.string(8)?),
            // GLOBAL and STACK_GLOBAL push a class. burn's reader must be able to skip complex storage, so that class
            // is replaced by `DoubleStorage`, whose elements are as wide as those of `complex64`.
            b'c' | 0x93 => {
                let (module, text, real): (_, _, &[u8]) = match &taken[..] {
                    [module, name] => (module.text, name.text, b"00ctorch\nDoubleStorage\n"),
                    _ => (input.line()?, input.line()?, b"ctorch\nDoubleStorage\n"),
                };
                let is_complex = module == b"torch" && text.starts_with(b"Complex");
                edits.extend(is_complex.then_some((start..input.at, real.to_vec())));
                stack.push(PickleValue {
                    text,
                    is_complex,
                    ..plain
                });
            }
            // These opcodes push a constant, an empty container, a tuple or a reference to a tensor's storage.
            b'N' | 0x88 | 0x89 | b')' | b']' | b'}' | 0x8f | b't' | 0x91 | 0x85..=0x87 | b'Q' => {
                // The older, non-zip format of `torch.save` finds a storage by adding up the sizes of those before it,
                // and an element of `complex128` takes two doubles. So the last two fields of such a reference are
                // popped, and pushed again with twice the length (LONG1) and no view (`N`).
                if let [_, class, _, _, len, _] = taken[..]
                    && class.text == b"ComplexDoubleStorage"
                {
                    let doubles = (little_endian(len.text) as u64).checked_mul(2)?;
                    let opcodes = [b"00\x8a\x08", &doubles.to_le_bytes()[..], b"N"];
                    edits.push((start..start, opcodes.concat()));
                }
                stack.push(PickleValue {
                    is_complex,
                    ..plain
                });
            }
            // These opcodes call a function or a class. A call that would rebuild a complex tensor is replaced by
            // `00N`, which pops the function and its arguments and pushes `None`.
            b'R' | 0x81 | 0x92 => {
                let is_complex =
                    is_complex && taken[0].text.starts_with(b"_rebuild") && opcode == b'R';
                edits.extend(is_complex.then_some((start..input.at, b"00N".to_vec())));
                let made_at = (taken[0].text != b"OrderedDict").then_some(input.at);
                stack.push(PickleValue {
                    made_at,
                    is_complex,
                    ..plain
                });
            }
            // BUILD sets an object's attributes. Unless the object is a `torch.nn.Module`, the opcode is replaced by
            // `0` (POP), which discards them, since burn's reader refuses other objects that hold tensors.
            b'b' if stack.last()?.made_at.is_some() && !taken[0].is_module_state => {
                edits.push((start..input.at, b"0".to_vec()));
            }
            b'b' => {}
            // These opcodes add items to a container. If a call created the container, as for a subclass of `dict`, it
            // is replaced by a plain empty list, set or dictionary.
            b'a' | b'e' | 0x90 | b's' | b'u' => {
                let (container, empty): (_, &[u8]) = match opcode {
                    b'a' | b'e' => (stack.last_mut()?, b"0]"),
                    0x90 => (stack.last_mut()?, b"0\x8f"),
                    _ => (stack.last_mut()?, b"0}"),
                };
                edits.extend(container.made_at.map(|at| (at..at, empty.to_vec())));
                // An optimizer's state is keyed by tensors, and burn's reader accepts no object as a key, so those
                // items are discarded: `00` pops one key and value, and `1` (POP_MARK) pops all of them.
                let has_object_keys = taken.iter().step_by(2).all(|key| key.made_at.is_some());
                match opcode {
                    b's' if has_object_keys => edits.push((start..input.at, b"00".to_vec())),
                    b'u' if has_object_keys => edits.push((start..input.at, b"1".to_vec())),
                    _ => {}
                }
                container.is_module_state |= taken.iter().any(|key| key.text == b"_parameters");
            }
            _ => return None,
        }
    }
}
