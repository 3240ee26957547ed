//! Finding the entries of a `torch.save` file for which its reader has refused it.
//!
//! That reader, like every other in Rust, cannot pass over an object that is filled as a dictionary or a list is, or that
//! holds a tensor, and it does not say where it met one. This follows the pickle's stack for names alone, and builds nothing.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

const MOST_ENTRIES: usize = 8;
const LONGEST_NAME: u64 = 200;

/// What is known of a value.
#[derive(Clone, Default)]
struct Value {
    /// A string's text, or the name of a class or of an object's class. Empty for Python's own containers.
    name: String,
    /// The entries at fault, each by its path from here and its type.
    faults: Vec<(String, String)>,
}

impl Value {
    fn named(name: String) -> Self {
        Self {
            name,
            faults: Vec::new(),
        }
    }

    fn blame(&mut self) {
        self.faults = vec![(String::new(), self.name.clone())];
    }

    fn hold(&mut self, key: Option<&str>, value: Self) {
        let nest = |(path, kind): (String, String)| match key {
            Some(key) if path.is_empty() => (key.to_owned(), kind),
            Some(key) if path.len() < LONGEST_NAME as usize => (format!("{key}.{path}"), kind),
            _ => (path, kind),
        };
        self.faults.extend(value.faults.into_iter().map(nest));
        self.faults.truncate(MOST_ENTRIES);
    }
}

/// Each as `` `path` (type) ``. `refused` is the type that the reader has named, if any.
pub(super) fn entries_at_fault(path: &Path, refused: &str) -> Option<Vec<String>> {
    let root = match zip::ZipArchive::new(File::open(path).ok()?) {
        Ok(mut archive) => {
            let count = archive.len();
            let is_pickle = |index: &usize| {
                archive
                    .by_index_raw(*index)
                    .is_ok_and(|file| file.name_raw().ends_with(b"data.pkl"))
            };
            let index = (0..count).find(is_pickle)?;
            follow(&mut BufReader::new(archive.by_index(index).ok()?), refused)?
        }
        // The older format begins with three pickles about itself.
        Err(_) => {
            let mut file = BufReader::new(File::open(path).ok()?);
            (0..4).map(|_| follow(&mut file, refused)).last()??
        }
    };
    let entries = Vec::from_iter(
        root.faults
            .iter()
            .map(|(path, kind)| format!("`{path}` ({kind})")),
    );
    (!entries.is_empty()).then_some(entries)
}

fn number(input: &mut impl Read, len: usize) -> Option<u64> {
    let mut bytes = [0; 8];
    input.read_exact(&mut bytes[..len]).ok()?;
    Some(u64::from_le_bytes(bytes))
}

/// The start of the bytes that follow a length of `len` bytes.
fn text(input: &mut impl Read, len: usize) -> Option<String> {
    let (len, mut start) = (number(input, len)?, Vec::new());
    let mut all = input.take(len);
    all.by_ref()
        .take(LONGEST_NAME)
        .read_to_end(&mut start)
        .ok()?;
    std::io::copy(&mut all, &mut std::io::sink()).ok()?;
    Some(String::from_utf8_lossy(&start).into_owned())
}

/// One pickle of protocol 2 or later. `pickletools` in Python's library describes the opcodes.
fn follow(input: &mut impl BufRead, refused: &str) -> Option<Value> {
    let (mut stack, mut marks, mut memo) = (Vec::<Value>::new(), Vec::new(), HashMap::new());
    let class = |module: &str, name: &str| {
        let mut class = Value::named(format!("{module}.{name}"));
        match &*class.name {
            "collections.OrderedDict" => class.name.clear(),
            name if name == refused || name.starts_with("torch.Complex") => class.blame(),
            _ => {}
        }
        class
    };
    loop {
        let opcode = number(input, 1)? as u8;
        let taken = match opcode {
            b't' | 0x91 | b'e' | b'u' | 0x90 => stack.len().checked_sub(marks.pop()?)?,
            0x85 | b'Q' | b'R' | 0x81 | b'b' | b'a' => 1,
            0x86 | 0x92 | 0x93 | b's' => 2,
            0x87 => 3,
            _ => 0,
        };
        let taken = stack.split_off(stack.len().checked_sub(taken)?);
        match opcode {
            b'.' => return stack.pop(),
            b'(' => marks.push(stack.len()),
            0x80 | 0x95 => drop(number(input, if opcode == 0x80 { 1 } else { 8 })?),
            b'q' | b'r' => drop(memo.insert(
                number(input, if opcode == b'q' { 1 } else { 4 })?,
                stack.last()?.clone(),
            )),
            0x94 => drop(memo.insert(memo.len() as u64, stack.last()?.clone())),
            b'h' | b'j' => stack.push(
                memo.get(&number(input, if opcode == b'h' { 1 } else { 4 })?)?
                    .clone(),
            ),
            b'K' | b'M' | b'J' | b'G' => {
                let len = 1 << b"KMJG".iter().position(|known| *known == opcode)?;
                stack.push(Value::named(number(input, len)?.to_string()));
            }
            0x8c | b'U' | b'C' | 0x8a => stack.push(Value::named(text(input, 1)?)),
            b'X' | b'T' | b'B' | 0x8b => stack.push(Value::named(text(input, 4)?)),
            0x8d | 0x8e | 0x96 => stack.push(Value::named(text(input, 8)?)),
            b'c' => {
                let mut lines = input
                    .by_ref()
                    .take(2 * LONGEST_NAME)
                    .lines()
                    .map_while(Result::ok);
                stack.push(class(&lines.next()?, &lines.next()?));
            }
            0x93 => stack.push(class(&taken[0].name, &taken[1].name)),
            // Constants, empty containers, tuples and references to storage.
            b'N' | 0x88 | 0x89 | b')' | b']' | b'}' | 0x8f | b't' | 0x91 | 0x85..=0x87 | b'Q' => {
                let mut made = Value::default();
                taken.into_iter().for_each(|item| made.hold(None, item));
                stack.push(made);
            }
            // A call leaves its object in the place of the class.
            b'R' | 0x81 | 0x92 | b'b' => {
                let object = stack.last_mut()?;
                taken.into_iter().for_each(|item| object.hold(None, item));
                if opcode == b'b' && !object.name.is_empty() && !object.faults.is_empty() {
                    object.blame();
                }
            }
            b'a' | b'e' | 0x90 | b's' | b'u' if !stack.last()?.name.is_empty() => {
                stack.last_mut()?.blame()
            }
            b'a' | b'e' | 0x90 => taken
                .into_iter()
                .try_for_each(|item| stack.last_mut().map(|list| list.hold(None, item)))?,
            b's' | b'u' => {
                for pair in taken.chunks_exact(2) {
                    stack.last_mut()?.hold(Some(&pair[0].name), pair[1].clone());
                }
            }
            _ => return None,
        }
    }
}
