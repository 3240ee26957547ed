//! Named tensors as bytes and files.

use burn::prelude::*;
use burn::tensor::DType;
use burn_data_parallel::NamedTensors;
use proptest::prelude::*;

use crate::common::*;

const TYPES: [DType; 6] = [
    DType::F64,
    DType::F32,
    DType::F16,
    DType::BF16,
    DType::I64,
    DType::U8,
];

fn collections() -> impl Strategy<Value = NamedTensors> {
    let tensor = (
        prop::collection::vec(0..4_usize, 0..4),
        prop::sample::select(&TYPES[..]),
    );
    let tensor = tensor.prop_map(|(shape, dtype)| {
        let values = (0..shape.iter().product::<usize>()).map(|at| at as f32);
        TensorData::new(values.collect(), shape).convert_dtype(dtype)
    });
    prop::collection::vec(("[a-zé.\"]{0,6}", tensor), 0..5).prop_map(NamedTensors::from_iter)
}

fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [
        &(header.len() as u64).to_le_bytes(),
        header.as_bytes(),
        data,
    ]
    .concat()
}

fn one_tensor(dtype: &str, shape: &str, end: u64, data: &[u8]) -> Vec<u8> {
    let header =
        format!(r#"{{"w":{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[0,{end}]}}}}"#);
    file(&header, data)
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn bytes_round_trip(named in collections()) {
        let back = NamedTensors::from_bytes(&named.to_bytes().unwrap()).unwrap();
        prop_assert!(back.iter().all(|(_, data)| data.iter::<f64>().count() == data.num_elements()));
        prop_assert_eq!(back, named);
    }

    #[test]
    fn cut_off_bytes_are_an_error(named in collections(), cut: prop::sample::Index) {
        let bytes = named.to_bytes().unwrap();
        assert_error(NamedTensors::from_bytes(&bytes[..cut.index(bytes.len())]), &["cut off"]);
    }

    #[test]
    fn corrupt_bytes_never_give_more_than_they_hold(
        named in collections(),
        changes: [(prop::sample::Index, u8); 2],
    ) {
        let mut bytes = named.to_bytes().unwrap();
        for (at, byte) in changes {
            *at.get_mut(&mut bytes) = byte;
        }
        let read = NamedTensors::from_bytes(&bytes).unwrap_or_default();
        prop_assert!(read.iter().map(|(_, data)| data.as_bytes().len()).sum::<usize>() < bytes.len());
    }

    #[test]
    fn sizes_that_the_data_does_not_back_are_an_error(bits in 1..62_u32, honest_end: bool) {
        let len = 1_u64 << bits;
        let bytes = one_tensor("F32", &len.to_string(), if honest_end { 4 * len } else { 4 }, &[0; 4]);
        assert_error(NamedTensors::from_bytes(&bytes), &["not valid safetensors"]);
        assert_error(NamedTensors::from_bytes(&len.to_le_bytes()), &["not valid safetensors"]);
    }
}

#[test]
fn what_the_format_or_burn_cannot_hold_is_named() {
    let read = |bytes: Vec<u8>| NamedTensors::from_bytes(&bytes);
    assert_error(
        read(one_tensor("F8_E4M3", "1", 1, &[0])),
        &["`w`", "F8_E4M3"],
    );
    assert_error(read(one_tensor("BOOL", "1", 1, &[2])), &["`w`", "bool"]);
    assert_error(
        read(b"PK\x03\x04 a zip archive".to_vec()),
        &["`torch.save`"],
    );
    let reserved = NamedTensors::from([("__metadata__", TensorData::from([1_f32]))]);
    assert_error(reserved.to_bytes(), &["reserves"]);
}

#[test]
fn saving_replaces_a_file_whole_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights.safetensors");
    let [old, new] = [1.0, 2.0].map(|w| state(&Scale::new(w, &flex())));
    old.save(&path).unwrap();
    // A second name for the old file shows whether it was written over or replaced.
    let link = folder.path().join("link");
    std::fs::hard_link(&path, &link).unwrap();
    new.save(&path).unwrap();
    assert_eq!(NamedTensors::load(&path).unwrap(), new);
    assert_eq!(NamedTensors::load(&link).unwrap(), old);

    let taken = folder.path().join("folder");
    std::fs::create_dir(&taken).unwrap();
    assert_error(new.save(&taken), &["folder"]);
    assert_error(
        NamedTensors::load(folder.path().join("absent")),
        &["absent"],
    );
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 3);
}
