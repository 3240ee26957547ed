//! The messages of iFLearner 0.1.0, with the field numbers of that release (Apache-2.0). Fields that
//! this party does not use are left out.

use std::collections::BTreeMap;

use prost::Message;

pub(crate) const REGISTER: &str = "msg_register";
pub(crate) const READY: &str = "msg_client_ready";
pub(crate) const UPLOAD: &str = "msg_upload_param";
pub(crate) const COMPLETE: &str = "msg_complete";
pub(crate) const RESULT: &str = "msg_aggregate_result";
pub(crate) const TRAIN: &str = "msg_notify_training";

#[derive(Message)]
pub(crate) struct BaseRequest {
    #[prost(string, tag = "1")]
    pub(crate) party_name: String,
    #[prost(string, tag = "2")]
    pub(crate) kind: String,
    #[prost(bytes = "vec", tag = "3")]
    pub(crate) data: Vec<u8>,
}

#[derive(Message)]
pub(crate) struct BaseResponse {
    /// The status code, which is 0 unless the request was refused.
    #[prost(int32, tag = "1")]
    pub(crate) code: i32,
    #[prost(string, tag = "2")]
    pub(crate) message: String,
    #[prost(string, tag = "3")]
    pub(crate) kind: String,
    #[prost(bytes = "vec", tag = "4")]
    pub(crate) data: Vec<u8>,
}

#[derive(Message)]
pub(crate) struct RegistrationInfo {
    #[prost(int32, tag = "1")]
    pub(crate) sample_num: i32,
}

#[derive(Message)]
pub(crate) struct RegistrationResponse {
    #[prost(string, tag = "1")]
    pub(crate) strategy: String,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Parameter {
    #[prost(double, repeated, tag = "1")]
    pub(crate) values: Vec<f64>,
    #[prost(int32, repeated, tag = "2")]
    pub(crate) shape: Vec<i32>,
}

pub(crate) type Parameters = BTreeMap<String, Parameter>;

#[derive(Message)]
pub(crate) struct UploadParam {
    #[prost(int32, tag = "1")]
    pub(crate) epoch: i32,
    #[prost(btree_map = "string, message", tag = "2")]
    pub(crate) parameters: Parameters,
}

#[derive(Message)]
pub(crate) struct AggregateResult {
    #[prost(btree_map = "string, message", tag = "1")]
    pub(crate) parameters: Parameters,
}
