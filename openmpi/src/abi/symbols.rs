//! The functions and data of libmpi that tandem uses in every series.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicI32};

use super::{self as abi, Class, Communicator, define_symbols};

define_symbols! {
    pub struct Symbols;
    fn opal_progress() -> c_int;
    fn opal_progress_unregister(unsafe extern "C" fn() -> c_int) -> c_int;
    fn opal_datatype_commit(*mut abi::Datatype) -> c_int;
    fn opal_class_initialize(*mut Class);
    fn opal_pointer_array_set_item(*mut c_void, c_int, *mut c_void) -> c_int;
    fn opal_pointer_array_add(*mut c_void, *mut c_void) -> c_int;
    fn mca_base_component_var_register(
        *const abi::Component, *const c_char, *const c_char, c_int, *mut c_void, c_int, c_int, c_int, c_int, *mut c_void
    ) -> c_int;
    fn mca_base_component_pvar_register(
        *const abi::Component, *const c_char, *const c_char, c_int, c_int, c_int, *mut c_void, c_int, c_int,
        abi::ReadVariable, *const c_void, *const c_void, *mut c_void
    ) -> c_int;
    fn mca_base_var_find_by_name(*const c_char, *mut c_int) -> c_int;
    fn mca_base_var_get_value(c_int, *mut *const c_void, *mut c_void, *mut c_void) -> c_int;
    fn mca_base_var_set_value(c_int, *const c_void, usize, c_int, *const c_char) -> c_int;
    fn mca_base_var_register(
        *const c_char, *const c_char, *const c_char, *const c_char, *const c_char, c_int, *mut c_void, c_int, c_int,
        c_int, c_int, *mut c_void
    ) -> c_int;
    fn mca_base_framework_open(*mut abi::Framework, c_int) -> c_int;
    fn mca_base_framework_components_register(*mut abi::Framework, c_int) -> c_int;
    fn opal_mem_hooks_support_level() -> c_int;
    fn opal_mem_hooks_register_release(unsafe extern "C" fn(*mut c_void, usize, *mut c_void, bool), *mut c_void) -> c_int;
    fn ompi_group_translate_ranks(*mut abi::Group, c_int, *const c_int, *mut abi::Group, *mut c_int) -> c_int;
    fn mca_pml_base_pml_check_selected(*const c_char, *mut c_void, usize) -> c_int;
    fn mca_pml_base_bsend_request_alloc_buf(usize) -> *mut u8;
    fn mca_pml_base_bsend_request_free(*mut u8) -> c_int;
    fn ompi_datatype_get_single_predefined_type_from_args(*mut abi::Datatype) -> *mut abi::Datatype;
    fn opal_info_get_bool(*mut c_void, *const c_char, *mut bool, *mut c_int) -> c_int;
    fn opal_infosubscribe_subscribe(
        *mut c_void, *const c_char, *const c_char, extern "C" fn(*mut c_void, *const c_char, *const c_char) -> *const c_char
    ) -> c_int;
    fn PMPI_Pack(*const u8, c_int, *mut abi::Datatype, *mut u8, c_int, *mut c_int, *mut Communicator) -> c_int;
    fn PMPI_Unpack(*mut u8, c_int, *mut c_int, *const u8, c_int, *mut abi::Datatype, *mut Communicator) -> c_int;
    fn PMPI_Sendrecv_replace(
        *const u8, c_int, *mut abi::Datatype, c_int, c_int, c_int, c_int, *mut Communicator, *mut abi::Status
    ) -> c_int;
    fn PMPI_Comm_call_errhandler(*mut Communicator, c_int) -> c_int;
    fn PMPI_Comm_get_name(*mut Communicator, *mut u8, *mut c_int) -> c_int;
    fn PMPI_Topo_test(*mut Communicator, *mut c_int) -> c_int;
    fn PMPI_Cartdim_get(*mut Communicator, *mut c_int) -> c_int;
    fn PMPI_Cart_shift(*mut Communicator, c_int, c_int, *mut c_int, *mut c_int) -> c_int;
    fn PMPI_Graph_neighbors_count(*mut Communicator, c_int, *mut c_int) -> c_int;
    fn PMPI_Graph_neighbors(*mut Communicator, c_int, c_int, *mut c_int) -> c_int;
    fn PMPI_Dist_graph_neighbors_count(*mut Communicator, *mut c_int, *mut c_int, *mut c_int) -> c_int;
    fn PMPI_Dist_graph_neighbors(*mut Communicator, c_int, *mut c_int, *mut c_int, c_int, *mut c_int, *mut c_int) -> c_int;
    static opal_uses_threads: AtomicBool;
    static opal_datatype_basicDatatypes: *const abi::Datatype;
    static opal_memory_base_framework: abi::Framework;
    static ompi_pml_base_framework: abi::Framework;
    static ompi_coll_base_framework: abi::Framework;
    static ompi_osc_base_framework: abi::Framework;
    static mca_pml_base_pml: c_void;
    static ompi_mpi_state: AtomicI32;
    static mca_pml_base_selected_component: abi::PmlComponent;
    static ompi_op_ddt_map: c_int;
    static ompi_mpi_op_max: abi::Op;
    static ompi_mpi_op_min: abi::Op;
    static ompi_mpi_op_sum: abi::Op;
    static ompi_mpi_op_prod: abi::Op;
    static ompi_mpi_op_land: abi::Op;
    static ompi_mpi_op_band: abi::Op;
    static ompi_mpi_op_lor: abi::Op;
    static ompi_mpi_op_bor: abi::Op;
    static ompi_mpi_op_lxor: abi::Op;
    static ompi_mpi_op_bxor: abi::Op;
    static ompi_mpi_op_maxloc: abi::Op;
    static ompi_mpi_op_minloc: abi::Op;
    static ompi_datatype_basicDatatypes: *mut abi::Datatype;
    static ompi_mpi_comm_null: Communicator;
    static ompi_mpi_comm_world: Communicator;
    static ompi_mpi_datatype_null: abi::Datatype;
    static ompi_mpi_offset: abi::Datatype;
    static ompi_mpi_unsigned_long: abi::Datatype;
    static ompi_request_functions: abi::RequestFunctions;
    static ompi_request_null: abi::Request;
    static ompi_request_empty: abi::Request;
    static ompi_request_f_to_c_table: c_void;
    static ompi_message_null: abi::Message;
    static ompi_message_f_to_c_table: c_void;
    static ompi_communicator_t_class: Class;
    static ompi_comm_cid_context_t_class: Class;
    static ompi_win_t_class: Class;
    static ompi_mpi_win_null: abi::Object;
    static ompi_datatype_t_class: Class;
    static ompi_op_t_class: Class;
    static ompi_request_t_class: Class;
    static ompi_message_t_class: Class;
    static mca_coll_base_module_t_class: Class;
}
