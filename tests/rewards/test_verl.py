import json
import os

import pytest

from syncline.errors import InputError
from syncline.report.excerpts import sample_excerpts
from syncline.report.metrics import sample_records
from syncline.rewards.scorer import TrainerState
from syncline.samples import EpisodeRecord


def test_extra_info_is_a_dict_with_the_number_of_turns(scoring):
    score = scoring(lambda solution_str, extra_info: {"score": 0, "got": extra_info})
    score({"texts": ["a"]}, {"texts": ["a"], "extra_info": {"index": 3, "note": None}}, ["a"])
    score.completions[2].episode = EpisodeRecord([], turns=3)
    score.scorer.score(score.groups, TrainerState(0, 0, 0))
    assert [each.extras["got"] for each in score.completions] == [
        {"num_turns": 2},
        {"index": 3, "note": None, "num_turns": 2},
        {"num_turns": 6},
    ]
    assert score.groups[1].prompt.columns == {"extra_info": {"index": 3, "note": None}}


def test_keys_named_as_a_samples_fields_overwrite_nothing(scoring, tmp_path):
    score = scoring(lambda solution_str: {"score": 1, "messages": [{"role": "judge"}], "tool_mask": 7})
    score(["said"])
    record = sample_records(1, score.groups[0], 0, 0.0)[0]
    assert (record["lambda/messages"], record["lambda/tool_mask"]) == ([{"role": "judge"}], 7)
    (tmp_path / "samples.jsonl").write_text(json.dumps(record) + "\n")
    [[(shown, _)]], _ = sample_excerpts(tmp_path)[1]
    assert shown["sequences"] == [(1, [], [("", "said", [])])] and shown["extras"]["lambda/tool_mask"] == "7"


def test_the_batch_form_gets_lists_and_may_return_numbers_or_dicts(scoring):
    def batch(data_sources, solution_strs, ground_truths, extra_infos, scale, **others):
        got = [data_sources, solution_strs, ground_truths, extra_infos, others]
        return [0.5, {"score": scale, "acc": True, "got": got}, None]

    def columns(solution_strs, ground_truths):
        return {"score": [0, 10, 20], "size": [len(text) for text in solution_strs]}

    score = scoring({"name": batch, "args": {"scale": 3}}, columns)
    score.scorer.check_columns({"prompt", "reward_model"}, "data.train")
    row = {"texts": ["a", "bb", "ccc"], "data_source": "s", "reward_model": {"ground_truth": "g"}}
    assert score(row) == [[0.5, 13, 20]]
    got = [["s"] * 3, row["texts"], ["g"] * 3, [{"num_turns": 2}] * 3, {}]
    assert score.completions[1].extras == {"acc": True, "got": got, "size": 2}
    assert (score.metrics["rewards/batch/acc"], score.metrics["rewards/columns/size"]) == (1, 2)
    with pytest.raises(InputError, match='"batch" needs the column "answer"'):
        score.scorer.check_columns({"prompt"}, "data.train")
    with pytest.raises(InputError, match='"batch" on .* 3 scores for 2 completions'):
        score(row | {"texts": ["a", "b"]})


def test_a_batch_that_crashes_is_tried_again_one_by_one(scoring):
    score = scoring(lambda solution_strs: [int(text) or os._exit(1) for text in solution_strs])
    assert score(["2", "0", "3"]) == [[2, 0, 3]]
    assert [each.failed for each in score.completions] == [False, True, False]


def test_a_scorer_gets_the_token_ids_that_it_names(scoring):
    def one(solution_str, response_ids, prompt_ids, completion_ids=None):
        return {"score": 0, "one": [response_ids, prompt_ids, completion_ids]}

    def batch(solution_strs, completion_ids):
        return [{"score": 0, "batch": completion_ids}] * 2

    score = scoring(one, batch)
    score.scorer.check_columns({"prompt"}, "data.train")
    score(["ab", "c"])
    assert score.completions[0].extras == {"one": [[97, 98], [1], [97, 98]], "batch": [[97, 98], [99]]}
    assert sample_records(1, score.groups[0], 0, 0.0)[0]["scores"] == {"one": 0, "batch": 0}
