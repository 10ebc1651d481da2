//! Shards, collectives and control flow that differs among devices.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tpusim_eval::{ErrorKind, Host, Options, Shard};
use tpusim_ir::*;

use crate::{elements, launch, prepare, shard};

fn mesh(partitions: &[u32]) -> Arc<Mesh> {
    Arc::new(Mesh { partitions: partitions.to_vec(), ..Mesh::new(&[("x", 2), ("y", 3)]) })
}

fn vector(len: usize) -> TensorType {
    TensorType::new(DType::S32, &[len])
}

/// A `shard_map` in which each of six devices has `len` elements.
fn per_device(
    mesh: &Arc<Mesh>,
    len: usize,
    body: impl FnOnce(&mut Builder, Value) -> Value,
) -> Module {
    let sharding = Arc::new(Sharding::named(mesh, &[&["x", "y"]]).unwrap());
    let mut builder = Builder::new("per_device");
    builder.module.partition_count = 6;
    let x = builder.parameter(vector(6 * len));
    let region = builder.region(&[vector(len)], |builder, tile| vec![body(builder, tile[0])]);
    let ty = vector(6 * builder.module[builder.module[region].results[0]].dims[0]);
    let manual = ManualComputation {
        in_shardings: vec![sharding.clone()],
        out_shardings: vec![sharding.clone()],
        manual_axes: [0, 1][..].into(),
    };
    let op = builder.op(OpKind::ManualComputation(Box::new(manual)), &[x], [ty], &[region]);
    let result = builder.module[op].results[0];
    let mut module = builder.finish(&[result]);
    (module.parameters[0].sharding, module.results[0].sharding) =
        (Some(sharding.clone()), Some(sharding));
    module
}

fn shards(tiles: &[Vec<i32>]) -> Vec<Vec<Shard>> {
    vec![tiles.iter().map(|tile| shard(DType::S32, &[tile.len()], tile)).collect()]
}

fn run(module: Module, tiles: &[Vec<i32>]) -> Vec<Vec<i32>> {
    launch(&prepare(module, Options::default()).unwrap(), shards(tiles)).unwrap().results[0]
        .iter()
        .map(elements)
        .collect()
}

/// A member's result, from its group's tiles and its place among them.
type Expected<'a> = dyn Fn(Vec<&[i32]>, usize) -> Vec<i32> + 'a;

#[test]
fn collectives_follow_their_groups_along_the_mesh_or_across_it() {
    let tiles: Vec<Vec<i32>> =
        (0..6).map(|device| (0..6).map(|index| 10 * device + index).collect()).collect();
    let groupings: [&[&[u32]]; 5] = [
        &[&[0, 1, 2], &[3, 4, 5]],
        &[&[0, 3], &[1, 4], &[2, 5]],
        &[&[0, 3, 1, 4, 2, 5]],
        &[&[0, 1], &[2, 3], &[4, 5]],
        &[&[5, 0, 2], &[1, 4, 3]],
    ];
    for (members, order) in groupings
        .into_iter()
        .flat_map(|members| [(members, &[][..]), (members, &[4, 2, 0, 5, 1, 3])])
    {
        let (groups, size): (Groups, _) =
            (members.iter().map(|group| group.to_vec()).collect(), members[0].len());
        let check = |kind: OpKind, len: usize, expected: &Expected| {
            let module = per_device(&mesh(order), 6, |builder, x| {
                let reduces = matches!(kind, OpKind::AllReduce(_) | OpKind::ReduceScatter { .. });
                let regions =
                    Vec::from_iter(reduces.then(|| builder.combiner(BinaryOp::Add, DType::S32)));
                let op = builder.op(kind.clone(), &[x], [vector(len)], &regions);
                builder.module[op].results[0]
            });
            let got = run(module, &tiles);
            for (group, (place, &device)) in members
                .iter()
                .flat_map(|group| group.iter().enumerate().map(move |member| (group, member)))
            {
                assert_eq!(
                    got[device as usize],
                    expected(
                        group.iter().map(|&member| &tiles[member as usize][..]).collect(),
                        place
                    ),
                    "{kind:?}"
                );
            }
        };
        let sums = |all: Vec<&[i32]>| {
            (0..6).map(|index| all.iter().map(|tile| tile[index]).sum()).collect::<Vec<i32>>()
        };
        let piece = |tile: &[i32], place: usize| tile[place * 6 / size..][..6 / size].to_vec();
        check(OpKind::AllGather { dimension: 0, groups: groups.clone() }, 6 * size, &|all, _| {
            all.concat()
        });
        check(OpKind::AllReduce(groups.clone()), 6, &|all, _| sums(all));
        check(
            OpKind::ReduceScatter { dimension: 0, groups: groups.clone() },
            6 / size,
            &|all, place| piece(&sums(all), place),
        );
        check(
            OpKind::AllToAll { split_dimension: 0, concat_dimension: 0, groups: groups.clone() },
            6,
            &|all, place| all.iter().flat_map(|tile| piece(tile, place)).collect(),
        );
        check(OpKind::CollectiveBroadcast(groups.clone()), 6, &|all, _| all[0].to_vec());
        check(
            OpKind::CollectivePermute(members.iter().map(|group| (group[0], group[1])).collect()),
            6,
            &|all, place| if place == 1 { all[0].to_vec() } else { vec![0; 6] },
        );
    }
}

#[test]
fn replicas_that_differ_stay_apart_from_launch_to_launch() {
    let mut builder = Builder::new("double");
    builder.module.partition_count = 6;
    let x = builder.parameter(vector(2));
    let sum = builder.binary(BinaryOp::Add, x, x);
    let mut module = builder.finish(&[sum]);
    module.parameters[0].sharding = Some(Arc::new(Sharding::named(&mesh(&[]), &[&["x"]]).unwrap()));
    module.results[0].sharding = module.parameters[0].sharding.clone();
    let executable = prepare(module, Options::default()).unwrap();
    let once = launch(&executable, shards(&[1, 1, 2, 5, 6, 6].map(|x| vec![x]))).unwrap().results;
    let twice = launch(&executable, once.clone()).unwrap().results;
    assert_eq!(
        twice[0].iter().flat_map(elements::<i32>).collect::<Vec<_>>(),
        [4, 4, 8, 20, 24, 24]
    );
    assert_eq!(
        once[0].iter().flat_map(elements::<i32>).collect::<Vec<_>>(),
        [2, 2, 4, 10, 12, 12],
        "a held argument is not written"
    );
}

/// Doubles each device's number until it reaches 10, with `inside` in the loop's body.
fn doubling(inside: impl FnOnce(&mut Builder, Value) -> Value) -> Module {
    per_device(&mesh(&[]), 1, |builder, x| {
        let condition = builder.region(&[vector(1)], |builder, x| {
            let (x, ten) =
                (builder.reshape(x[0], &[]), builder.splat(TensorType::scalar(DType::S32), 10.0));
            vec![builder.compare(Comparison::Lt, x, ten)]
        });
        let body = builder.region(&[vector(1)], |builder, x| {
            let x = inside(builder, x[0]);
            vec![builder.binary(BinaryOp::Add, x, x)]
        });
        let op = builder.op(OpKind::While, &[x], [vector(1)], &[condition, body]);
        builder.module[op].results[0]
    })
}

struct Log(Vec<(usize, i32)>);

impl Host for Log {
    fn send(&mut self, _: i64, partition: usize, data: Shard) -> Result<(), String> {
        self.0.push((partition, elements(&data)[0]));
        Ok(())
    }

    fn recv(&mut self, channel: i64, _: usize, _: &TensorType) -> Result<Shard, String> {
        Err(format!("nothing on {channel}"))
    }
}

#[test]
fn devices_leave_a_loop_one_by_one() {
    let module = doubling(|builder, x| {
        let token = builder.typed(OpKind::AfterAll, &[], TensorType::scalar(DType::Token));
        builder.typed(OpKind::Send { channel: 1 }, &[x, token], TensorType::scalar(DType::Token));
        x
    });
    let (mut log, arguments) = (Log(Vec::new()), shards(&[2, 20, 5, 30, 40, 3].map(|x| vec![x])));
    let outcome = prepare(module, Options::default())
        .unwrap()
        .run(arguments, &mut log, &AtomicBool::new(false))
        .unwrap();
    assert_eq!(
        outcome.results[0].iter().flat_map(elements::<i32>).collect::<Vec<_>>(),
        [16, 20, 10, 30, 40, 12]
    );
    assert_eq!(log.0, [(0, 2), (2, 5), (5, 3), (0, 4), (5, 6), (0, 8)]);
    assert_eq!(
        outcome.observed.loops.values().map(|trips| trips.iterations).collect::<Vec<_>>(),
        [3]
    );
}

#[test]
fn a_collective_that_some_members_skip_is_a_named_deadlock() {
    let module = doubling(|builder, x| {
        let add = builder.combiner(BinaryOp::Add, DType::S32);
        builder.inferred(
            OpKind::AllReduce([vec![0, 1, 2], vec![3, 4, 5]].into()),
            &[x],
            DType::S32,
            &[add],
        )
    });
    assert_eq!(
        run(module.clone(), &[1, 1, 1, 20, 30, 40].map(|x| vec![x])).concat(),
        [36, 36, 36, 20, 30, 40]
    );
    let error = launch(
        &prepare(module, Options::default()).unwrap(),
        shards(&[1, 1, 1, 20, 1, 40].map(|x| vec![x])),
    )
    .unwrap_err();
    assert!(
        error.kind == ErrorKind::FailedPrecondition
            && error.message.contains("device 4 waits in a collective for device 3"),
        "{error}"
    );
}
