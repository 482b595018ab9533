import carpool


def preprocess(body):
    if "question" not in body:
        raise carpool.BadRequest("send a question")
    return {"inputs": f"Q: {body['question']}\nA:"}


def postprocess(reply, body):
    return {"question": body["question"], "answer": reply["generated_text"]}
